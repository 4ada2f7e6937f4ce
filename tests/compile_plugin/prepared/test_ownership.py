"""A token gets its own row's adapter, or the call raises and names the layer."""

import copy

import pytest
import torch
import transformers as hf
from torch import nn

import lora_fused
from graph_runs import no_compile
from peft_models import adapted, alone, base_llama, twins
from support import DEVICE, LENIENT, OLDEST_TORCH, assert_close, randint, randn

pytestmark = pytest.mark.usefixtures("no_grad")
IMAGE, VIDEO, NAMES = 120, 121, ["a0", "a1"]


def llava(**settings):
    tower = hf.CLIPVisionConfig(
        hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2,
        image_size=8, patch_size=4,
    )  # fmt: skip
    config = hf.LlavaConfig(text_config=base_llama().config, vision_config=tower, image_token_index=IMAGE)
    return adapted(hf.LlavaForConditionalGeneration(config), (4, 4), **settings)


def with_images(*counts):
    tokens = randint(2, 100, 2, 12)
    for row, count in enumerate(counts):
        tokens[row, 1 : 1 + 4 * count] = IMAGE
    return {"input_ids": tokens, "pixel_values": randn(sum(counts), 3, 8, 8)}


@pytest.mark.slow
@pytest.mark.parametrize("target", ["fc1", "linear_1", "patch_embedding"])
def test_images_follow_their_row(target):
    fast, plain = twins(llava(target_modules=[target, "down_proj"]), options=LENIENT)
    for counts in ((1, 1), (0, 2), (2, 1)):
        assert_rows_are_their_own(fast, plain, with_images(*counts))


def assert_rows_are_their_own(fast, plain, batch):
    want = [alone(plain, name)(**batch).logits[row] for row, name in enumerate(NAMES)]
    assert_close(fast(**batch, adapter_names=NAMES).logits, torch.stack(want))


@pytest.mark.parametrize(("counts", "beams"), [((2, 0), 1), ((1, 1), 2)], ids=str)
def test_generate_with_images(counts, beams):
    plain, batch = llava(target_modules=["fc1", "linear_1"]), with_images(*counts)
    settings = {
        "max_new_tokens": 2,
        "num_beams": beams,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    with lora_fused.capture() as report:
        got = twins(plain)[0].generate(**batch, **settings, adapter_names=NAMES).logits[0].chunk(2)
    assert sum("fc1" in rewrite.module_path for rewrite in report.rewrites) == 2
    for row, name in enumerate(NAMES):
        assert_close(got[row], alone(plain, name).generate(**batch, **settings).logits[0].chunk(2)[row])


def test_a_second_turn_brings_only_its_own_images():
    plain, first, second = llava(target_modules=["fc1", "down_proj"]), with_images(2, 0), with_images(0, 2)
    second["input_ids"] = torch.cat([first["input_ids"], second["input_ids"]], 1)
    settings = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}

    def converse(model, **routing):
        cache = model(**first, **routing, use_cache=True).past_key_values
        return model.generate(**second, **settings, **routing, past_key_values=cache).logits[0]

    want = [converse(alone(plain, name))[row] for row, name in enumerate(NAMES)]
    assert_close(converse(lora_fused.prepare(plain), adapter_names=NAMES), torch.stack(want))


def test_a_medium_that_we_do_not_know_is_refused():
    """Video-LLaVA's images come as `pixel_values_images`, and would pass for the video's frames."""
    like = llava().config
    config = hf.VideoLlavaConfig(
        vision_config=like.vision_config, text_config=like.text_config, image_token_index=IMAGE,
        video_token_index=VIDEO,
    )  # fmt: skip
    fast = lora_fused.prepare(adapted(hf.VideoLlavaForConditionalGeneration(config), (4, 4)))
    tokens = with_images(1, 0)["input_ids"]
    tokens[1, :10] = VIDEO
    media = {"pixel_values_images": randn(1, 3, 8, 8), "pixel_values_videos": randn(1, 2, 3, 8, 8)}
    with pytest.raises(ValueError, match="the prompts' placeholders do not show"):
        fast(input_ids=tokens, **media, adapter_names=NAMES)


def test_images_in_a_packed_row():
    fast, plain = twins(llava(target_modules=["fc1", "down_proj"]))
    batch = with_images(2, 1)
    want = torch.cat([alone(plain, name)(**batch).logits[row] for row, name in enumerate(NAMES)])
    row = {
        "input_ids": batch["input_ids"].view(1, -1),
        "position_ids": torch.arange(24, device=DEVICE)[None] % 12,
    }
    assert_close(fast(**batch | row, use_cache=False, adapter_names=NAMES).logits[0], want)


def qwen():
    text = base_llama().config.to_diff_dict()
    text = {key: text[key] for key in text if key.endswith(("_size", "_layers", "_heads"))}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 2, 2]}
    tower = {"depth": 2, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "out_hidden_size": 48}
    tower |= {"patch_size": 2, "window_size": 8, "fullatt_block_indexes": [1]}
    config = hf.Qwen2_5_VLConfig(
        text_config=text, vision_config=tower, image_token_id=IMAGE, video_token_id=VIDEO
    )
    targets = ["qkv", "mlp.0", "mlp.2", "down_proj"]
    return adapted(hf.Qwen2_5_VLForConditionalGeneration(config), (4, 4), target_modules=targets)


def with_patches(*rows):
    """Each row is a list of (placeholder, grid)."""
    tokens, batch = randint(2, 100, 2, 20), {}
    for row, items in enumerate(rows):
        start = 1
        for placeholder, (t, h, w) in items:
            tokens[row, start : (start := start + t * h * w // 4)] = placeholder
            start += 1
    for placeholder, name, key in ((IMAGE, "image", "pixel_values"), (VIDEO, "video", "pixel_values_videos")):
        if grids := [grid for items in rows for own, grid in items if own == placeholder]:
            batch[f"{name}_grid_thw"] = grid = torch.tensor(grids, device=DEVICE)
            batch[key] = randn(int(grid.prod(1).sum()), 24)
    return {"input_ids": tokens, "mm_token_type_ids": (tokens == IMAGE) + 2 * (tokens == VIDEO), **batch}


def test_packed_patches_follow_their_row():
    plain = qwen()
    fast = lora_fused.prepare(copy.deepcopy(plain))
    assert_rows_are_their_own(
        fast, plain, with_patches([(IMAGE, (1, 6, 6)), (IMAGE, (1, 2, 4))], [(IMAGE, (1, 4, 2))])
    )
    assert_rows_are_their_own(fast, plain, with_patches([(VIDEO, (2, 2, 2))], [(VIDEO, (1, 4, 6))]))
    with pytest.raises(ValueError, match=r"visual\S* belongs to: the prompts' placeholders"):
        fast(**with_patches([(VIDEO, (1, 2, 2))], [(IMAGE, (1, 2, 2))]), adapter_names=NAMES)


def test_experts_beside_packed_patches():
    text = {"vocab_size": 131, "hidden_size": 24, "num_hidden_layers": 1, "head_dim": 12}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 2}
    text |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 2, 2]}
    tower = {"depth": 1, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "out_hidden_size": 24}
    tower |= {"patch_size": 2, "num_position_embeddings": 16, "deepstack_visual_indexes": []}
    base = hf.Qwen3VLMoeForConditionalGeneration(
        hf.Qwen3VLMoeConfig(text_config=text, vision_config=tower, image_token_id=IMAGE, video_token_id=VIDEO)
    )
    plain = adapted(base, (4, 4), target_modules=["qkv"], target_parameters=["experts.gate_up_proj"])
    fast = lora_fused.prepare(copy.deepcopy(plain))
    assert_rows_are_their_own(fast, plain, with_patches([(IMAGE, (1, 4, 4))], [(IMAGE, (1, 4, 2))]))
    settings = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    settings["input_ids"] = randint(2, 100, 2, 5)  # whose positions then have 4 on their first axis
    want = [alone(plain, name).generate(**settings).logits[1][row] for row, name in enumerate(NAMES)]
    assert_close(fast.generate(**settings, adapter_names=NAMES).logits[1], torch.stack(want))


@pytest.mark.slow
def test_generate_with_a_tower_that_breaks_the_graph():
    plain, batch = qwen(), with_patches([(IMAGE, (1, 4, 4))], [(IMAGE, (1, 4, 2))])
    settings = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    with lora_fused.capture() as report:
        got = twins(plain)[0].generate(**batch, **settings, adapter_names=NAMES).logits[1]
    if not OLDEST_TORCH:  # which cannot compile this tower's attention
        assert any("qkv" in rewrite.module_path for rewrite in report.rewrites)
    for row, name in enumerate(NAMES):
        assert_close(got[row], alone(plain, name).generate(**batch, **settings).logits[1][row])


@pytest.mark.slow
def test_gemmas_images_follow_their_row():
    text = {
        "vocab_size": 131,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 1,
        "head_dim": 8,
    }
    tower = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    tower |= {"image_size": 8, "patch_size": 2}
    config = hf.Gemma3Config(
        text_config=text, vision_config=tower, mm_tokens_per_image=4, image_token_index=IMAGE
    )
    base = hf.Gemma3ForConditionalGeneration(config)
    nn.init.normal_(base.model.multi_modal_projector.mm_input_projection_weight)
    fast, plain = twins(adapted(base, (4, 4), target_modules=["fc1", "down_proj"]))
    assert_rows_are_their_own(fast, plain, with_images(2, 1))


def test_images_whose_owners_cannot_be_known():
    fast, _ = twins(llava(target_modules=["fc1", "down_proj"]))
    batch = {**with_images(0, 2), "image_sizes": torch.full((2, 2), 8, device=DEVICE)}  # they might differ
    for call in (fast, lambda **batch: fast.generate(**batch, max_new_tokens=2)):
        with pytest.raises(ValueError, match=r"which row each token of \S*fc1 belongs to"):
            call(**batch, adapter_names=NAMES)


def test_images_in_any_row_while_only_the_text_is_adapted():
    fast, plain = twins(llava(target_modules=["down_proj"], modules_to_save=["lm_head"]))
    batch = {**with_images(2, 0), "adapter_names": NAMES}
    assert_close(fast(**batch).logits, plain(**batch).logits)


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList([nn.Sequential(nn.Linear(8, 8))])

    def forward(self, x):
        return self.experts[0](x[0, :2])  # two tokens of the first row


def test_an_experts_share_of_the_tokens():
    fast = lora_fused.prepare(adapted(Mixture(), (2, 2), target_modules=["0.0"]))
    with pytest.raises(ValueError, match=r"experts\.0\.0 belongs to: an expert"):
        fast(randn(2, 3, 8), adapter_names=NAMES)


class Turning(nn.Module):
    def __init__(self, turns):
        super().__init__()
        self.layer, self.turns = nn.Linear(8, 8), turns

    def forward(self, x):
        return self.layer(x.transpose(0, 1).contiguous() if self.turns else x)


@pytest.mark.parametrize("rows", [2, 4])
def test_as_many_tokens_as_rows(rows):
    x, names = randn(rows, rows, 8), NAMES * (rows // 2)
    fast, plain = twins(adapted(Turning(False), (2, 2), target_modules=["layer"]))
    assert_close(fast(x, adapter_names=names), plain(x, adapter_names=names))
    fast, _ = twins(adapted(Turning(True), (2, 2), target_modules=["layer"]))
    for _ in range(2):
        with pytest.raises(ValueError, match=r"model\.layer belongs to"):
            fast(x, adapter_names=names)


@pytest.mark.slow
def test_a_refused_call_leaves_the_model_compiled():
    fast, plain = twins(llava(target_modules=["fc1", "down_proj"]))
    with pytest.raises(ValueError, match="belongs to"):
        fast(**with_images(2, 0), image_sizes=torch.full((2, 2), 8, device=DEVICE), adapter_names=NAMES)
    batch = {**with_images(1, 1), "adapter_names": NAMES}
    with lora_fused.capture() as report:
        fast(**batch)
    assert report.coverage.covered >= 2
    with no_compile():
        assert_close(fast(**batch).logits, plain(**batch).logits)


def test_the_trial_of_a_square_batch_leaves_batch_norms_alone():
    plain = adapted(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), (2, 2), target_modules=["0"]).train()
    fast, x = lora_fused.prepare(copy.deepcopy(plain)), randn(4, 4)
    assert_close(fast(x, adapter_names=["a0"] * 4), plain(x))
    assert_close(fast.state_dict(), plain.state_dict())


def encoder_layer(*targets):
    return adapted(
        nn.TransformerEncoderLayer(16, 2, 24, dropout=0, batch_first=True), (2, 2), target_modules=targets
    )


def test_torchs_fused_encoder_does_not_skip_the_mix():
    plain, x = encoder_layer("linear1"), randn(2, 3, 16)
    for fast in (lora_fused.prepare(copy.deepcopy(plain)), twins(plain)[0]):
        assert_close(fast(x, adapter_names=NAMES), plain(x, adapter_names=NAMES))
    assert torch.backends.mha.get_fastpath_enabled()


@torch.enable_grad()
def test_multihead_attention_trains():
    fast, plain = twins(encoder_layer("self_attn", "linear1").train(), options=LENIENT)

    def gradients(model, x):
        return torch.autograd.grad(model(x).sin().sum(), [p for p in model.parameters() if p.requires_grad])

    with pytest.warns(UserWarning, match="self_attn keeps PEFT's own code"):
        for x in torch.randn(2, 2, 3, 16, device=DEVICE):
            assert_close(gradients(fast, x), gradients(plain, x), 1e-3)

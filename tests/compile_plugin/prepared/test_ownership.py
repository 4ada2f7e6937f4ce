"""A token gets its own row's adapter, or the call raises and names the layer."""

import copy

import pytest
import torch
import transformers as hf
from torch import nn

import lora_fused
from graph_runs import no_compile
from peft_models import adapted, base_llama, twins
from support import DEVICE, LENIENT, assert_close, randint, randn

pytestmark = pytest.mark.usefixtures("no_grad")
IMAGE, NAMES = 120, ["a0", "a1"]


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


@pytest.mark.parametrize("target", ["fc1", "linear_1", "patch_embedding"])
def test_two_images_in_one_row(target):
    fast, plain = twins(llava(target_modules=[target, "down_proj"]), options=LENIENT)
    even, uneven = with_images(1, 1), with_images(0, 2)
    assert_close(*(model(**even, adapter_names=NAMES).logits for model in (fast, plain)))
    for call in (fast, lambda **batch: fast.generate(**batch, max_new_tokens=2)):
        with pytest.raises(ValueError, match=rf"which row each token of \S*{target} belongs to"):
            call(**uneven, adapter_names=NAMES)
    assert_close(*(model(**uneven, adapter_names=["a1"] * 2).logits for model in (fast, plain)))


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


def test_a_refused_call_leaves_the_model_compiled():
    fast, plain = twins(llava(target_modules=["fc1", "down_proj"]))
    with pytest.raises(ValueError, match="belongs to"):
        fast(**with_images(2, 0), adapter_names=NAMES)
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

"""Any model that PEFT wraps, and the layers that have no bank."""

import copy

import pytest
import torch
import transformers as hf
from peft import LoraConfig, inject_adapter_in_model
from torch import nn

import lora_fused
from graph_runs import no_compile
from peft_models import MIX, adapted, assert_same_logits, llama, prompt, twins
from support import DEVICE, LENIENT, assert_close, randint, randn

pytestmark = pytest.mark.usefixtures("no_grad")

SMALL = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 4}
DECODER = {**SMALL, "vocab_size": 131, "num_key_value_heads": 2, "pad_token_id": 0, "eos_token_id": None}
WHISPER = {
    "vocab_size": 131, "num_mel_bins": 8, "d_model": 32, "encoder_layers": 1, "decoder_layers": 1,
    "encoder_attention_heads": 4, "decoder_attention_heads": 4, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48,
    "max_source_positions": 6, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
    "decoder_start_token_id": 1, "begin_suppress_tokens": None, "init_std": 0.2,
}  # fmt: skip


def tokens():
    return {"input_ids": randint(3, 131, 5, 6)}


def speech():
    return {"input_features": randn(5, 8, 12), "decoder_input_ids": randint(3, 131, 5, 3), "use_cache": False}


MODELS = {
    "qwen": (lambda: hf.Qwen2ForCausalLM(hf.Qwen2Config(**DECODER)), tokens, 7),
    "gemma": (
        lambda: hf.Gemma3ForCausalLM(hf.Gemma3TextConfig(**DECODER, head_dim=8, sliding_window=4)),
        tokens,
        7,
    ),
    "gpt2": (
        lambda: hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=131, n_embd=32, n_layer=1, n_head=4)),
        tokens,
        4,
    ),
    "bert": (lambda: hf.BertModel(hf.BertConfig(vocab_size=131, **SMALL)), tokens, 7),
    "vit": (
        lambda: hf.ViTModel(hf.ViTConfig(**SMALL, image_size=8, patch_size=4)),
        lambda: {"pixel_values": randn(5, 3, 8, 8)},
        7,
    ),
    "whisper": (lambda: hf.WhisperForConditionalGeneration(hf.WhisperConfig(**WHISPER)), speech, 16),
}


@pytest.mark.parametrize("name", MODELS)
def test_transformers_models(name):
    build, draw, layers = MODELS[name]
    fast, plain = twins(adapted(build(), (4, 8, 3)), fullgraph=True)
    with lora_fused.capture() as report:
        for names in (MIX, MIX[::-1]):
            batch = {**draw(), "adapter_names": names}
            assert_close(fast(**batch)[0], plain(**batch)[0])
    assert (len(report.graphs), report.counts["lora"]) == (1, layers)
    if plain.can_generate():
        batch.pop("decoder_input_ids", None)
        assert torch.equal(*(model.generate(**batch, max_new_tokens=7) for model in (fast, plain)))


def test_a_diffusers_transformer_with_injected_adapters():
    diffusers = pytest.importorskip("diffusers")
    plain = diffusers.SD3Transformer2DModel(
        sample_size=4, patch_size=2, in_channels=4, num_layers=1, attention_head_dim=8, num_attention_heads=4,
        joint_attention_dim=16, caption_projection_dim=32, pooled_projection_dim=16, out_channels=4,
    )  # fmt: skip
    for name, rank in (("ink", 4), ("oil", 2)):
        plain.add_adapter(LoraConfig(r=rank, target_modules=["to_q", "to_v"], init_lora_weights=False), name)
    fast, plain = twins(plain.to(DEVICE).eval(), fullgraph=True)
    batch = {
        "hidden_states": randn(2, 4, 4, 4),
        "encoder_hidden_states": randn(2, 3, 16),
        "pooled_projections": randn(2, 16),
        "timestep": randint(0, 9, 2),
    }
    with lora_fused.capture() as report:
        mixed = fast(**batch, adapter_names=["oil", "ink"]).sample
        for row, name in enumerate(("oil", "ink")):
            fast.set_adapter(name), plain.set_adapter(name)
            assert_close(mixed[row], plain(**batch).sample[row])
            for scale in (0.5, 3.0):
                scaled = {**batch, "joint_attention_kwargs": {"scale": scale}}
                assert_close(fast(**scaled).sample, plain(**scaled).sample)
    assert (len(report.graphs), report.counts["lora"]) == (2, 4)


class Reshaping(nn.Module):
    def __init__(self, rearrange):
        super().__init__()
        self.layer, self.rearrange = nn.Linear(24, 24), rearrange

    def forward(self, x, patches=None):
        return self.layer(self.rearrange(self, x if patches is None else patches))


def injected(rearrange):
    model = Reshaping(rearrange)
    for name in ("a0", "a1"):
        config = LoraConfig(r=3, target_modules=["layer"], init_lora_weights=False)
        inject_adapter_in_model(config, model, name)
    return twins(model.to(DEVICE))


def test_a_folded_batch_keeps_its_rows_adapters():
    fast, plain = injected(lambda _, x: x.flatten(0, 1))
    with lora_fused.capture() as report:
        for rows, length in ((2, 4), (4, 3)):
            x, names = randn(rows, length, 24), ["a1", "a0", "a0", "a1"][:rows]
            want = plain.layer(x, adapter_names=names).flatten(0, 1)
            assert_close(fast(x, adapter_names=names), want)
    assert report.counts["lora"] == 2


def test_ragged_inputs_are_never_split_evenly():
    fast, _ = injected(lambda _, patches: patches)
    with pytest.raises(ValueError, match="expected the batch on its first axis"):
        fast(randn(2, 4, 24), patches=randn(8, 24), adapter_names=["a0", "a1"])


@pytest.mark.parametrize(
    "rearrange", [lambda _, x: x.transpose(0, 1), lambda _, x: x[0, :3], lambda _, x: x[0]]
)
def test_an_input_whose_rows_are_not_the_batch_is_an_error(rearrange):
    fast, plain = injected(rearrange)
    x = randn(2, 4, 24)
    with pytest.raises(ValueError, match="expected the batch on its first axis"):
        fast(x, adapter_names=["a0", "a1"])
    assert_close(fast(x), plain(x))


def test_a_forward_that_changes_a_scale_itself():
    fast, plain = injected(lambda model, x: (model.layer.scale_layer(2.0), x)[1])
    x = randn(2, 4, 24)
    for _ in range(3):
        assert_close(fast(x), plain(x))


def with_hooked_head(model):
    model.get_output_embeddings().original_module.register_forward_hook(lambda *args: None)
    return model


def test_a_layer_that_we_cannot_route_follows_the_mix():
    fast, plain = twins(
        with_hooked_head(llama((4, 8, 3), target_modules=["q_proj"], modules_to_save=["lm_head"])),
        options=LENIENT,
    )
    with lora_fused.capture() as report, pytest.warns(UserWarning, match="lm_head keeps PEFT's own code"):
        assert_same_logits(fast, plain, adapter_names=MIX)
    assert report.counts["lora"] == 1
    assert sum("has hooks" in entry.reason for entry in report.declined) == 1
    with no_compile():
        assert_same_logits(fast, plain, adapter_names=MIX[::-1])
    batch = {**prompt(), "use_cache": True, "adapter_names": MIX, "num_beams": 2, "max_new_tokens": 3}
    assert torch.equal(lora_fused.prepare(copy.deepcopy(plain)).generate(**batch), plain.generate(**batch))


@pytest.mark.parametrize("scale_grad_by_freq", [False, True], ids=["in banks", "through PEFT"])
def test_weighted_rows_in_an_embedding(scale_grad_by_freq):
    plain = llama((4, 8), target_modules=["embed_tokens", "q_proj"])
    plain.get_input_embeddings().base_layer.scale_grad_by_freq = scale_grad_by_freq
    fast, batch = lora_fused.prepare(copy.deepcopy(plain)), prompt(2)
    plain.add_weighted_adapter(["a0", "a1"], [0.7, 0.3], "both", combination_type="cat")
    got = fast(**batch, adapter_names=[{"a0": 0.7, "a1": 0.3}, "a1"]).logits
    assert_close(got, plain(**batch, adapter_names=["both", "a1"]).logits)


def test_a_saved_head_cannot_be_weighted():
    fast = lora_fused.prepare(llama((4, 8), modules_to_save=["lm_head"]))
    with pytest.raises(ValueError, match="lm_head cannot be weighted"):
        fast(**prompt(1), adapter_names=[{"a0": 0.5, "a1": 0.5}])


def test_variants_keep_pefts_behaviour():
    plain = llama((4, 8), use_dora=True, target_modules=["embed_tokens"])
    fast = lora_fused.prepare(copy.deepcopy(plain))
    assert_same_logits(fast, plain)
    with pytest.raises(ValueError, match="DoRA"):
        fast(**prompt(2), adapter_names=["a0", "a1"])

    plain = llama((4, 8, 3), alora_invocation_tokens=[7])
    fast, batch = lora_fused.prepare(copy.deepcopy(plain)), prompt()
    batch["input_ids"][:, 3] = 7
    assert_same_logits(fast, plain, batch)
    assert_same_logits(fast, plain, batch, adapter_names=MIX)


def test_a_layer_that_would_drop_the_names_refuses_them():
    config = LoraConfig(r=2, target_modules=["self_attn", "linear1"], init_lora_weights=False)
    model = inject_adapter_in_model(
        config, nn.TransformerEncoderLayer(16, 2, 24, batch_first=True, dropout=0)
    )
    plain, x = model.to(DEVICE), randn(2, 3, 16)
    fast = lora_fused.prepare(copy.deepcopy(plain))
    assert_close(fast(x), plain(x))
    with pytest.raises(ValueError, match="cannot mix adapters in self_attn"):
        fast(x, adapter_names=["default", "__base__"])

"""`generate` gives plain PEFT's tokens, from compiled steps."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
import transformers

import lora_fused
from graph_runs import calls_of, no_compile, recorded_steps
from lora_fused._prepared.call.inventory import Inventory
from lora_fused._prepared.steps.replay import _Replay
from peft_models import (
    MIX,
    adapted,
    assert_same_steps,
    assert_same_tokens,
    base_llama,
    layer,
    llama,
    small,
    twins,
)
from support import DEVICE, QUICK, randint

# On a GPU, Inductor and its CUDA graphs are the point.
SETTINGS = {"options": {"strict": True} if DEVICE == "cuda" else QUICK}


def padded(length=6, rows=5):
    mask = torch.ones(rows, length, dtype=torch.long, device=DEVICE)
    mask[0, :2] = 0
    return {"input_ids": randint(2, 131, rows, length) * mask, "attention_mask": mask, "max_new_tokens": 6}


@pytest.mark.parametrize(
    "settings",
    [{}, {"num_beams": 2}, {"do_sample": True, "num_return_sequences": 2, "repeats": 2}],
    ids=["greedy", "beams", "sampled"],
)
def test_a_new_mix_compiles_and_records_nothing(settings):
    fast, plain = twins(llama((4, 8, 3)), fullgraph=True, **SETTINGS)
    with recorded_steps() as recorded, calls_of(_Replay, "__call__") as unchecked:
        with lora_fused.capture() as report:
            assert_same_tokens(fast, plain, padded(), adapter_names=MIX, **settings)
        assert (len(report.graphs), report.counts["lora"]) == (2, 14)  # the prompt and a step
        with no_compile():
            for names in (MIX[::-1], sorted(MIX)):
                assert_same_tokens(fast, plain, padded(), adapter_names=names, **settings)
    assert (len(recorded), len(unchecked)) == (1, 9)  # of each call's five steps, the first two are checked


def test_it_looks_for_changes_once_unless_the_users_code_runs_between_steps(monkeypatch):
    plain, looks, keep_up = small(), [], Inventory.keep_up
    fast = lora_fused.prepare(copy.deepcopy(plain))
    monkeypatch.setattr(Inventory, "keep_up", lambda *args: looks.append(1) or keep_up(*args))
    assert_same_tokens(fast, plain, padded(), adapter_names=MIX)
    assert len(looks) == 1
    monkeypatch.undo()

    def steps(model):
        def rebind(*_):
            layer(model).lora_B["a0"].weight.data = layer(model).lora_B["a0"].weight.data * -1.5

        settings = padded() | {"output_logits": True, "return_dict_in_generate": True}
        processed = model.generate(**settings, logits_processor=[lambda _, scores: rebind() or scores])
        with model.get_base_model().register_forward_hook(rebind):
            return processed.logits, model.generate(**settings).logits

    with torch.compiler.set_stance("force_eager"):
        assert_same_steps(steps)


def test_varying_prompts_take_a_few_graphs_on_any_thread():
    fast, plain = twins(llama((4, 8, 3)), **SETTINGS)
    with lora_fused.capture() as report, ThreadPoolExecutor(1) as pool:
        for length, rows in [(6, 5), (70, 3), (9, 4), (150, 2), (12, 5)]:
            pool.submit(
                assert_same_tokens, fast, plain, padded(length, rows), adapter_names=MIX[:rows]
            ).result()
    assert len(report.graphs) <= 4


def test_a_returned_cache_is_the_callers_to_keep():
    fast, plain = twins(llama((4, 8, 3)), **SETTINGS)
    batch = {**padded(), "adapter_names": MIX}
    with torch.inference_mode():
        first = fast.generate(**batch, return_dict_in_generate=True)
    fast.generate(**padded(), adapter_names=MIX[::-1])
    batch |= {
        "input_ids": first.sequences.clone(),
        "attention_mask": torch.nn.functional.pad(batch["attention_mask"], (0, 6), value=1),
    }
    got = fast.generate(**batch, past_key_values=first.past_key_values)
    assert torch.equal(got, plain.generate(**batch))


def test_transformers_own_compile_config():
    plain = llama((4, 8, 3))
    fast = lora_fused.prepare(copy.deepcopy(plain))
    config = transformers.CompileConfig(backend="lora_fused")
    config._compile_all_devices = True
    settings = {"cache_implementation": "static", "compile_config": config}
    with lora_fused.capture() as report:
        for routing in ({}, {"adapter_names": MIX}, {"adapter_names": MIX[::-1]}):
            batch = {**padded(), **routing}
            assert torch.equal(fast.generate(**batch, **settings), plain.generate(**batch))
    assert (len(report.graphs), report.counts["lora"]) == (2, 14)


def test_switching_adapters_between_steps():
    fast, plain = twins(llama((4, 8, 3)), **SETTINGS)
    batch, tokens = padded(), []
    for model in (fast, plain):

        def switch(ids, scores, model=model):
            model.set_adapter(f"a{ids.shape[1] % 3}")
            return scores

        tokens.append(model.generate(**batch, logits_processor=[switch]))
    assert torch.equal(*tokens)


def test_generating_inside_a_step_leaves_the_outer_cache_alone():
    fast, plain = twins(llama().get_base_model(), options=QUICK)
    batch, other, tokens = padded(), padded(), []
    for model in (fast, plain):

        def look_ahead(ids, scores, model=model):
            with torch.compiler.set_stance("force_eager"):
                model.generate(**other)
            return scores

        tokens.append(model.generate(**batch, logits_processor=[look_ahead]))
    assert torch.equal(*tokens)


@pytest.mark.parametrize("beams", [1, 2])
def test_encoder_decoder(beams):
    config = transformers.T5Config(
        vocab_size=131, d_model=32, d_kv=8, d_ff=48, num_layers=1, num_heads=4, decoder_start_token_id=0,
        eos_token_id=None, initializer_factor=2.0,
    )  # fmt: skip
    model = adapted(transformers.T5ForConditionalGeneration(config), (4, 8, 3), task_type="SEQ_2_SEQ_LM")
    fast, plain = twins(model, **SETTINGS)
    with recorded_steps() as recorded, calls_of(_Replay, "__call__") as unchecked:
        with lora_fused.capture() as report:
            assert_same_tokens(fast, plain, padded(), adapter_names=MIX, num_beams=beams)
        assert report.coverage.covered == report.coverage.layers >= 16, report
        with no_compile():
            assert_same_tokens(fast, plain, padded(), adapter_names=MIX[::-1], num_beams=beams)
    assert (len(recorded), len(unchecked)) == (1, 6)


def generated_logits(model, **settings):
    tokens = torch.arange(2, 16, device=DEVICE).view(2, 7)
    batch = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "max_new_tokens": 4}
    return model.generate(**batch, **settings, output_logits=True, return_dict_in_generate=True).logits


def attention_without_a_mask(module, query, key, value, attention_mask, **kwargs):
    """As flash attention with no padding: the last query sees every key that it is given."""
    out = F.scaled_dot_product_attention(query, key, value, is_causal=query.shape[2] > 1, enable_gqa=True)
    return out.transpose(1, 2), None


def test_an_attention_that_takes_no_mask_keeps_its_own_cache():
    transformers.AttentionInterface.register("maskless", attention_without_a_mask)
    plain = small()
    plain.set_attn_implementation("maskless")
    assert_same_steps(generated_logits, plain)


def test_a_window_that_only_the_cache_heeds():
    assert_same_steps(generated_logits, small(base=base_llama(sliding_window=4, initializer_range=0.2)))


def test_a_model_that_pads_its_inputs_to_a_static_caches_length():
    class Padding(transformers.LlamaForCausalLM):
        def prepare_inputs_for_generation(self, input_ids, **kwargs):
            for cache in kwargs.values():
                if isinstance(cache, transformers.StaticCache):
                    assert cache.get_max_length() >= input_ids.shape[1]
            return super().prepare_inputs_for_generation(input_ids, **kwargs)

    base = base_llama()
    base.__class__ = Padding
    assert_same_steps(generated_logits, small(base=base))


def test_chunked_attention_whose_mask_generate_cannot_make(monkeypatch):
    def older_mask(config, inputs_embeds, attention_mask): ...

    monkeypatch.setattr(transformers.masking_utils, "create_chunked_causal_mask", older_mask)
    assert_same_steps(generated_logits, small(base=base_llama(attention_chunk_size=64)))


@pytest.mark.parametrize(
    "settings", [{"prefill_chunk_size": 3}, {"cache_implementation": "static"}, {"use_cache": False}], ids=str
)
def test_other_ways_to_fill_the_cache(settings):
    assert_same_steps(lambda model: generated_logits(model, **settings, adapter_names=["a1", "a2"]))


def test_weights_that_a_logits_processor_rebinds():
    def steps(model):
        def rebind(ids, scores):
            weight = layer(model).lora_B["a0"].weight
            weight.data = weight.data * -2
            return scores

        return generated_logits(model, logits_processor=[rebind])

    assert_same_steps(steps)

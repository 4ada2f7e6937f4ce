"""An adapter for each sequence of a packed row."""

import copy

import pytest
import torch
from transformers import DynamicCache

import lora_fused
from graph_runs import no_compile
from peft_models import alone, llama, mixture, small, twins
from support import DEVICE, LENIENT, assert_close, needs_compiled_checkpoints, needs_gpu, randint

NAMES = ["a1", "__base__", "a0"]
KINDS = {
    "linear": lambda: llama((4, 8)),
    "embedding and head": lambda: small(target_modules=["embed_tokens", "lm_head"]),
    "dora": lambda: small(use_dora=True),
    "saved modules": lambda: small(modules_to_save=["embed_tokens", "lm_head"]),
    "trained tokens": lambda: small(trainable_token_indices=list(range(1, 131, 2))),
    "experts": mixture,
}


def packed(*rows):
    positions = [[position for length in row for position in range(length)] for row in rows]
    positions = torch.tensor(positions, device=DEVICE)
    return {"input_ids": randint(1, 131, *positions.shape), "position_ids": positions, "use_cache": False}


def one_by_one(plain, batch, lengths, names=NAMES):
    sequences = batch["input_ids"].flatten().split(lengths)
    outs = [
        alone(plain, name)(input_ids=ids[None]).logits[0] for name, ids in zip(names, sequences, strict=True)
    ]
    return torch.cat(outs).view(*batch["input_ids"].shape, -1)


@torch.no_grad()
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_layer(kind):
    fast, plain = twins(KINDS[kind]())
    batch = packed([5, 9, 3])
    want = one_by_one(plain, batch, [5, 9, 3])
    with lora_fused.capture() as report:
        assert_close(fast(**batch, adapter_names=NAMES).logits, want)
    assert report.coverage.covered == report.coverage.layers
    batch["position_ids"] = packed([1, 2, 14])["position_ids"]
    with no_compile():
        got = fast(**batch, adapter_names=NAMES[::-1]).logits
    assert_close(got, one_by_one(plain, batch, [1, 2, 14], NAMES[::-1]))


@torch.no_grad()
def test_new_lengths_and_counts_settle():
    fast, plain = twins(small())
    for lengths in ([5, 9, 3], [4, 4, 4]):
        fast(**packed(lengths), adapter_names=NAMES)
    for lengths in ([7, 30], [2, 2, 9, 1, 6]):
        batch, names = packed(lengths), (NAMES * 2)[: len(lengths)]
        with no_compile():
            got = fast(**batch, adapter_names=names).logits
        assert_close(got, one_by_one(plain, batch, lengths, names))


@torch.no_grad()
@pytest.mark.parametrize("kept", [0, 2, [5, 0, 1, 2, 3, 4]], ids=str)
@pytest.mark.parametrize("by_peft", [False, True])
def test_several_rows_and_the_logits_to_keep(kept, by_peft):
    fast, plain = twins(small(target_modules=["q_proj", "lm_head"]), options=LENIENT)
    if by_peft:
        fast.get_output_embeddings().lora_A["a0"].register_forward_hook(lambda *_: None)
    batch, kept = packed([6], [5, 1]), torch.tensor(kept, device=DEVICE) if isinstance(kept, list) else kept
    want = one_by_one(plain, batch, [6, 5, 1])[:, kept if torch.is_tensor(kept) else slice(-kept, None)]
    assert_close(fast(**batch, adapter_names=NAMES, logits_to_keep=kept).logits, want)


@torch.no_grad()
def test_cumulative_lengths_and_weights():
    fast, plain = twins(small())
    batch, names = packed([3, 4]), [{"a0": 0.5, "a1": 2}, "a2"]
    want = [
        fast(input_ids=ids, adapter_names=[item]).logits
        for item, ids in zip(names, batch["input_ids"].split([3, 4], 1), strict=True)
    ]
    ends = torch.tensor([0, 3, 7], dtype=torch.int32, device=DEVICE)
    assert_close(fast(**batch, cu_seq_lens_q=ends, adapter_names=names).logits, torch.cat(want, 1))
    assert_close(fast(**batch, adapter_names=["a2"]).logits, plain(**batch, adapter_names=["a2"]).logits)


@pytest.mark.parametrize("how", ["compiled", "checkpointed", "eager"])
def test_training(how):
    plain, batch, names = small((4, 8)).train(), packed([5, 9]), ["a1", "a0"]
    plain.base_model.set_adapter(names)
    fast = lora_fused.prepare(copy.deepcopy(plain)) if how == "eager" else twins(plain)[0]
    if how == "checkpointed":
        needs_compiled_checkpoints()
        fast.gradient_checkpointing_enable({"use_reentrant": False})
    with lora_fused.capture() as report:
        fast(**batch, adapter_names=names).logits.sin().sum().backward()
    assert report.counts["lora"] == (0 if how == "eager" else 2)
    for name, ids in zip(names, batch["input_ids"].split([5, 9], 1), strict=True):
        (one := alone(plain, name))(input_ids=ids).logits.sin().sum().backward()
        got, want = ([p.grad for key, p in m.named_parameters() if f".{name}." in key] for m in (fast, one))
        assert_close(got, want, 1e-3)


def test_a_list_that_fits_nothing_gives_both_counts():
    fast = lora_fused.prepare(small())
    with pytest.raises(ValueError, match=r"batch size \(1\) or the number of packed sequences \(3\), got 2"):
        fast(**packed([2, 2, 2]), adapter_names=["a0", "a1"])
    with pytest.raises(ValueError, match=r"batch size \(1\), got 3"):
        fast.generate(**packed([2, 2, 2]), adapter_names=NAMES, max_new_tokens=1)
    for ends in ([0, 2, 5], [2, 4, 6], [0, 7, 6]):
        with pytest.raises(ValueError, match="cu_seq_lens_q to rise from 0 to the 6 tokens"):
            fast(**packed([2, 4]), cu_seq_lens_q=torch.tensor(ends, device=DEVICE), adapter_names=NAMES[:2])


@needs_gpu
@torch.no_grad()
@pytest.mark.parametrize("has_cache", [False, True])
def test_a_wrong_list_is_found_while_the_gpu_is_behind(has_cache):
    fast, batch, cache = lora_fused.prepare(small()), packed([2, 2, 2]), DynamicCache()
    fast(**batch, adapter_names=NAMES)
    torch.cuda._sleep(10**9)
    with pytest.raises(ValueError, match=r"packed sequences \(3\), got 2"):
        fast(**batch, past_key_values=cache if has_cache else None, adapter_names=["a0", "a1"])
    assert cache.get_seq_length() == 0

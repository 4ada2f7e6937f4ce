"""A long life of serving: decode under CUDA graphs, with mixes that change and adapters that come and go."""

import gc
import random

import pytest
import torch
from transformers import StaticCache

from graph_runs import no_compile, recorded_steps
from peft_models import llama, saved_adapter, twins
from support import DEVICE, QUICK, assert_close, needs_gpu, randint

STEPS, STEPS_FOR_EACH_SWAP, ROWS = 10_000, 50, 6
SMALL_POOL_BLOCK = 2 * 2**20  # what the allocator takes at a time
CALLS, CALLS_FOR_EACH_SWAP = 1000, 20


def memory():
    """On a CPU it is that of all living tensors, but for the row numbers that its kernels remember."""
    gc.collect()
    if DEVICE == "cuda":
        return torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    tensors = [each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter)]
    storages = [each.untyped_storage() for each in tensors if each.is_floating_point()]
    return sum({each.data_ptr(): each.nbytes() for each in storages}.values()), 0


@needs_gpu
@pytest.mark.slow
def test_memory_stays_flat_and_nothing_compiles(tmp_path, no_grad):
    fast, plain = twins(llama((4, 8, 3), layers=2), max_adapters=4, mode="reduce-overhead", options=None)
    folders = [saved_adapter(tmp_path / str(rank), rank, layers=2) for rank in (1, 5, 8)]
    caches = {model: StaticCache(plain.config, max_cache_len=STEPS_FOR_EACH_SWAP) for model in (fast, plain)}
    draw = random.Random(0)

    def decode(model, tokens, names):
        return model(input_ids=tokens, past_key_values=caches[model], adapter_names=names).logits

    def serve_one_adapter(turn):
        for model in (fast, plain):
            model.load_adapter(folders[turn % len(folders)], adapter_name=f"new{turn}")
            caches[model].reset()
        for step in range(STEPS_FOR_EACH_SWAP):
            tokens, names = randint(1, 131, ROWS, 1), draw.choices(["__base__", *plain.peft_config], k=ROWS)
            got = decode(fast, tokens, names)
            if step < 2:  # PEFT's own steps would take most of the time
                assert_close(got, decode(plain, tokens, names), 1e-3)
        for model in (fast, plain):
            model.delete_adapter(f"new{turn}")

    for turn in range(len(folders)):
        serve_one_adapter(turn)
    before = memory()
    with no_compile():
        for turn in range(STEPS // STEPS_FOR_EACH_SWAP):
            serve_one_adapter(turn)
    allocated, reserved = memory()
    assert allocated == before[0]
    assert reserved <= before[1] + 2 * SMALL_POOL_BLOCK  # it may split its small blocks another way
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


@pytest.mark.slow
def test_generate_settles_for_changing_sizes_mixes_and_adapters(tmp_path):
    shape = {"target_modules": ["q_proj", "down_proj"]}
    options = None if DEVICE == "cuda" else QUICK
    fast, plain = twins(llama((4, 8, 3), **shape), max_adapters=4, options=options)
    folders = [saved_adapter(tmp_path / str(rank), rank, **shape) for rank in (1, 5, 8)]
    draw = random.Random(0)

    def generate(rows, length, is_checked):
        mask = torch.ones(rows, length, dtype=torch.long, device=DEVICE)
        mask[0, 0] = 0
        names = draw.choices(["__base__", *plain.peft_config], k=rows)
        batch = {"input_ids": randint(1, 131, rows, length), "attention_mask": mask, "adapter_names": names}
        batch |= {"max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}
        got = fast.generate(**batch).logits
        if is_checked:  # PEFT's own calls would take most of the time
            assert_close(got, plain.generate(**batch).logits, 1e-3)

    def serve_one_adapter(turn, sizes):
        for model in (fast, plain):
            model.load_adapter(folders[turn % len(folders)], adapter_name=f"new{turn}")
        for i, size in enumerate(sizes):
            generate(*size, is_checked=i < 2)
        for model in (fast, plain):
            model.delete_adapter(f"new{turn}")

    with recorded_steps() as recorded:
        largest_first = [(rows, length) for rows in range(ROWS, 1, -1) for length in (150, 100, 9)]
        for turn in range(len(folders)):
            serve_one_adapter(turn, largest_first)
        before, recordings = memory(), len(recorded)
        with no_compile():
            for turn in range(CALLS // CALLS_FOR_EACH_SWAP):
                sizes = [(draw.randint(2, ROWS), draw.randint(8, 180)) for _ in range(CALLS_FOR_EACH_SWAP)]
                serve_one_adapter(turn, sizes)
        allocated, reserved = memory()
    assert len(recorded) == recordings > 0
    assert allocated == before[0]
    assert reserved <= before[1] + 2 * SMALL_POOL_BLOCK

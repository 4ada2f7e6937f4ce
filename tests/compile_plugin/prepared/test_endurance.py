"""A long life of serving: decode under CUDA graphs, with mixes that change and adapters that come and go."""

import gc
import random

import pytest
import torch
from transformers import StaticCache

from graph_runs import no_compile
from peft_models import llama, saved_adapter, twins
from support import assert_close, needs_gpu, randint

STEPS, STEPS_FOR_EACH_SWAP, ROWS = 10_000, 50, 6
SMALL_POOL_BLOCK = 2 * 2**20  # what the allocator takes at a time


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

    def memory():
        gc.collect()
        return torch.cuda.memory_allocated(), torch.cuda.memory_reserved()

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

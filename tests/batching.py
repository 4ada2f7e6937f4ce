"""What the tests of continuous batching share, with a stand-in for its CUDA graphs."""

import contextlib
from unittest import mock

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from graph_runs import calls_of
from lora_fused._prepared.steps import paged_cache
from peft_models import alone, base_llama, small
from support import DEVICE

NAMES, STEPS = ["a1", "__base__", "a0", "a2"], 6
TARGETS = ["q_proj", "v_proj", "down_proj", "lm_head"]


def lively(ranks=(4, 8, 3), layers=2, **settings):
    """Its tokens depend on its prefix and on its adapter."""
    return small(ranks, base_llama(layers, initializer_range=0.2), **{"target_modules": TARGETS, **settings})


def settings(copies=1, compiles=False, **paging):
    paging = {"page_size": 4, "num_blocks": 64, "max_batch_tokens": 16, **paging}
    config = transformers.GenerationConfig(
        max_new_tokens=STEPS, do_sample=False, eos_token_id=-1, pad_token_id=0, disable_compile=not compiles
    )
    config.num_return_sequences = copies
    return {
        "generation_config": config,
        "continuous_batching_config": transformers.ContinuousBatchingConfig(**paging),
    }


def prompts(*lengths):
    return [torch.randint(2, 131, (length,)).tolist() for length in lengths]


def continuation(plain, name, prompt):
    model = plain if name is None else alone(plain, name)
    tokens = model.generate(
        input_ids=torch.tensor([prompt], device=DEVICE), max_new_tokens=STEPS, do_sample=False
    )
    return tokens[0, len(prompt) :].tolist()


@contextlib.contextmanager
def serving(model, **paging):
    manager = model.init_continuous_batching(**settings(**paging))
    manager.start()
    try:
        yield manager
    finally:
        manager.stop(block=True)


def results(manager, count):
    found = [manager.get_result(timeout=300) for _ in range(count)]
    assert not any(each.error for each in found)
    return {each.request_id: each.generated_tokens for each in found}


class _GraphOnACpu(TorchDispatchMode):
    """As a CUDA graph, it runs none of the Python that it recorded: only the ops, on the same memory.

    It does not see Inductor's kernels.
    """

    def __init__(self):
        super().__init__()
        self._launches = []

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.lora_fused_paging.update.default:  # it finds the cache on the host
            with self:
                return paged_cache._update(*args)
        outputs = op(*args, **kwargs or {})
        if not op.is_view:
            self._launches.append((op, *tree_map_only(torch.Tensor, torch.detach, (args, kwargs, outputs))))
        return outputs

    def replay(self):
        for op, args, kwargs, outputs in self._launches:
            for old, new in zip(tree_leaves(outputs), tree_leaves(op(*args, **kwargs or {})), strict=True):
                if isinstance(old, torch.Tensor):
                    old.copy_(new)

    def reset(self):
        self._launches.clear()


@contextlib.contextmanager
def recorded_batches():
    """Gives two lists, with an item for each recording and for each replay. A CPU gets async mode too."""
    engine = transformers.generation.continuous_batching
    make_pair = engine.input_outputs.HostDeviceIOPair.__init__

    def with_idle_events(*args, **kwargs):
        with mock.patch.object(torch, "Event"):
            make_pair(*args, **kwargs)

    with contextlib.ExitStack() as stack:
        for owner, name, stand_in in (
            (engine.initialization, "get_accelerator_graph_name", lambda: "CUDAGraph"),
            (engine.model_runner, "get_memory_pools", lambda: (None, None)),
            (engine.model_runner, "memory_pool_context", contextlib.nullcontext),
            (engine.model_runner, "create_accelerator_graph", _GraphOnACpu),
            (engine.model_runner, "accelerator_graph_capture_context", lambda graph, **_: graph),
            (engine.input_outputs.ContinuousBatchingAsyncIOs, "_supported_device_types", ["cpu"]),
            (engine.input_outputs, "create_device_stream", lambda device: mock.Mock(device=device)),
            (engine.input_outputs.HostDeviceIOPair, "__init__", with_idle_events),
        ) * (DEVICE == "cpu"):
            stack.enter_context(mock.patch.object(owner, name, stand_in))
        yield (
            stack.enter_context(calls_of(engine.model_runner, "create_accelerator_graph")),
            stack.enter_context(
                calls_of(_GraphOnACpu if DEVICE == "cpu" else torch.cuda.CUDAGraph, "replay")
            ),
        )

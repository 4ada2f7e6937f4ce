"""A remembered call on fake tensors gives what running it would."""

import operator

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._pytree import tree_leaves

from lora_fused_patterns.rewrite.fakes import FakeCalls
from lora_fused_patterns.torch_internals import storage_id

INPUTS = [
    lambda: torch.empty(4, 6),
    lambda: torch.empty(6, 4).T,
    lambda: torch.empty(5, 6)[1:],
    lambda: torch.empty(4, 6, dtype=torch.int32),
    lambda: torch.empty(4, 6, device="meta"),
]
CALLS = [
    ("reshape", [24]),
    ("select", 0, 2),
    ("contiguous",),
    ("expand", [3, -1, -1]),
    (operator.mul, 1),
    (operator.mul, 1.0),
    (lambda x: [x + 1, x[1]],),
    (lambda x: list((x + 1).unbind()),),
    (lambda x: (x + 1)[2:],),
]


def facts(result, x):
    outs = tree_leaves(result)
    layouts = [
        (out.shape, out.stride(), out.storage_offset(), out.dtype, out.device, out is x) for out in outs
    ]
    memories = [storage_id(each) for each in (x, *outs)]
    return type(result), layouts, list(map(memories.index, memories))


@pytest.mark.parametrize("make", INPUTS)
def test_layouts_and_aliases_are_those_of_the_call(make):
    calls = FakeCalls()
    with FakeTensorMode():
        for x in (INPUTS[0](), make(), make()):
            for target, *rest in CALLS:
                want = getattr(x, target)(*rest) if isinstance(target, str) else target(x, *rest)
                assert facts(calls.run(target, (x, *rest), {}), x) == facts(want, x)


def test_a_repeated_call_runs_once_and_gives_new_memory():
    calls, runs = FakeCalls(), []

    def double(x):
        runs.append(x)
        return x * 2

    with FakeTensorMode():
        outs = [calls.run(double, (torch.empty(3),), {}) for _ in range(3)]
    assert (len(runs), len(set(map(storage_id, outs)))) == (1, 3)


def test_symbolic_arguments_gain_no_guard():
    calls, mode = FakeCalls(), FakeTensorMode(shape_env=ShapeEnv())
    x = mode.from_tensor(torch.empty(5), static_shapes=False)
    with mode:
        for _ in range(2):
            assert isinstance(calls.run(operator.mul, (x, 2), {}).shape[0], torch.SymInt)
            calls.run("fill_", (torch.ones(3), x.shape[0] / 2), {})
    assert not mode.shape_env.guards

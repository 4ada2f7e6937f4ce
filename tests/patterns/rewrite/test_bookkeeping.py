"""What the pass does to save time changes none of its answers."""

import gc
import itertools

import pytest
import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx

from lora_fused_patterns.driver import rewrite
from lora_fused_patterns.rewrite.builder import Builder
from lora_fused_patterns.torch_internals import faking
from lora_fused_patterns.view.canonical import Value
from lora_fused_patterns.view.factors import Labels
from lora_fused_patterns.view.graph_view import GraphView


def traced(function, *inputs):
    return make_fx(function, tracing_mode="fake")(*inputs)


def test_a_remembered_set_of_labels_follows_a_split():
    labels = Labels()
    axis = labels.new(6)
    assert labels.set_of(axis) == set(axis)
    outer, inner = labels.regroup(axis, (2, 3))
    assert labels.set_of(axis) == {*outer, *inner}


@pytest.mark.parametrize("present", list(itertools.product((False, True), repeat=3)))
@pytest.mark.parametrize("cuts", [(0, 1, 2, 3), (0, 2, 3), (0, 1, 1, 3), (0, 3)])
def test_a_broadcast_over_whole_axes_or_parts_of_them(present, cuts):
    labels, sizes = Labels(), (2, 3, 4)
    each = [labels.new(size) for size in sizes]
    source = list(itertools.compress(each, present))[::-1]
    axes = [labels.flat(*each[start:stop]) for start, stop in itertools.pairwise(cuts)]
    x = torch.randn([labels.size(axis) for axis in source])
    module = traced(lambda x: x, x)
    placeholder, output = module.graph.nodes
    with faking(module.graph):
        output.args = (Builder(output, (), {}, ()).rearrange(labels, placeholder, source, axes),)

    kept = [size if is_there else 1 for size, is_there in zip(sizes, present, strict=True)]
    want = x.permute(tuple(reversed(range(x.dim())))).reshape(kept).expand(sizes)
    assert torch.equal(fx.Interpreter(module).run(x), want.reshape([labels.size(axis) for axis in axes]))


def test_a_write_that_cannot_be_read_keeps_the_facts_of_its_own_result():
    def program(x):
        y = x * 2
        y[0, 0] = 1.0
        return y

    views = []
    torch.compile(program, backend=lambda module, _: views.append(GraphView(module.graph)) or module)(
        torch.ones(2, 3)
    )
    write = views[0].values[-2]
    assert (write.op, write.is_tensor, write.shape, write.memory) == (None, False, (), None)


STEPS = {
    "views": lambda v, s, ids: (v.t().t() * 1.5, s),
    "sums": lambda v, s, ids: (v + v.flip(0), s),
    "decays": lambda v, s, ids: (v * s.exp()[:, None] + 1, s),
    "choices": lambda v, s, ids: (torch.where(s[:, None] > 0, v[ids], v), s),
}


@pytest.mark.parametrize("step", STEPS)
def test_no_rule_recurses_on_a_graphs_depth(step):
    def program(v, s, ids, a, b):
        v = v @ a @ b
        for _ in range(400):
            v, s = STEPS[step](v, s, ids)
        return v @ a @ b

    module = traced(
        program, torch.ones(3, 16), torch.ones(3), torch.arange(3), torch.ones(16, 2), torch.ones(2, 16)
    )
    assert len(module.graph.nodes) > 800
    assert sum(each.family == "lora" for each in rewrite(module, strict=True).rewrites) >= 1


def test_the_pass_leaves_no_values_to_the_collector():
    def layer(x, weight, a, b):
        return (x @ weight + x @ a @ b).relu()

    def count():
        return sum(type(each) is Value for each in gc.get_objects())

    module = traced(layer, *map(torch.ones, [(3, 16), (16, 16), (16, 2), (2, 16)]))
    gc.disable()
    try:
        before = count()
        assert len(rewrite(module, strict=True).rewrites) == 1
        assert count() == before
    finally:
        gc.enable()

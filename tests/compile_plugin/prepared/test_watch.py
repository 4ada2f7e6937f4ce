"""A watch that compares memory sees all that its probes would, and asks them only after a change."""

import sys

import pytest
import torch
from torch import nn

from lora_fused._compat import dynamo, eager, memory
from lora_fused._prepared.store import watch
from lora_fused._prepared.store.watch import Snapshot, Watch
from support import DEVICE


class Other(nn.Linear):
    pass


def assigned(make):
    return lambda module: setattr(module.weight, "data", make(module.weight.data))


def flagged(tensor):
    assert eager.mark_unwritten(tensor)
    return tensor


CHANGES = {
    "another class": lambda module: setattr(module, "__class__", Other),
    "a forward": lambda module: setattr(module, "forward", print),
    "a new parameter": lambda module: setattr(module, "weight", nn.Parameter(module.weight.data)),
    "a deleted parameter": lambda module: delattr(module, "bias"),
    "new data": assigned(lambda data: flagged(data.clone())),
    "a leading slice": assigned(lambda data: data[:2]),
    "a shifted view": assigned(lambda data: data.as_strided(data.shape, data.stride(), 1)),
    "a swap": lambda module: torch.utils.swap_tensors(
        module.weight, nn.Parameter(module.weight.data.clone())
    ),
    "another storage": lambda module: module.weight.set_(module.weight.clone()),
}
WRITES = {
    "a write through data": lambda module: module.weight.data.add_(1),
    "a write that only counts": lambda module: torch.autograd.graph.increment_version(module.weight),
}


def watched(contents):
    modules, found = [nn.Linear(3, 4, device=DEVICE) for _ in range(3)], Watch()
    for i, module in enumerate(modules):
        module.weight.data = torch.randn(5, 3, device=DEVICE)[:4]
        found[i] = seen = Snapshot()
        seen.modules(module)
        seen.sizes(module.weight)
        seen.contents(module, module.weight) if contents else seen.addresses(module.weight)
    assert [found.changed() for _ in range(3)] == [[]] * 3
    return modules, found


@torch.no_grad()
@pytest.mark.parametrize("has_paths", [True, False])
@pytest.mark.parametrize(
    ("change", "contents"), [(name, False) for name in CHANGES] + [(name, True) for name in CHANGES | WRITES]
)
def test_each_change_is_seen(change, contents, has_paths, monkeypatch):
    if not has_paths:
        monkeypatch.setattr(memory, "paths", dict)
    modules, found = watched(contents)
    (CHANGES | WRITES)[change](modules[1])
    assert found.changed() == found.changed() == [1]


@pytest.mark.parametrize("view", [lambda flat: flat[16:16], lambda flat: flat.view(torch.bfloat16)[16:32]])
def test_an_address_that_moves_with_the_size_or_the_dtype_is_seen(view):
    flat, found = torch.zeros(64, device=DEVICE), Watch()
    found[0] = seen = Snapshot()
    seen.addresses(tensor := nn.Parameter(flat[16:32]))
    assert found.changed() == found.changed() == []
    tensor.data = view(flat)
    assert found.changed() == [0]


@pytest.mark.parametrize("has_versions", [True, False])
def test_an_attribute_that_a_hot_loop_sets_is_seen(has_versions, monkeypatch):
    """CPython specialises such a store."""
    if not has_versions:
        memory.paths()
        monkeypatch.setattr(dynamo, "dict_version", lambda: dynamo._Contents)
    owner, found = type("Owner", (), {})(), Watch()
    owner.value = 0
    for value in range(1, 200):
        found[0] = seen = Snapshot()
        seen.dicts(vars(owner))
        assert found.changed() == found.changed() == []
        owner.value = value
        assert found.changed()


@pytest.mark.parametrize("contents", [False, True])
def test_without_a_change_no_tensor_or_module_is_asked(contents, monkeypatch):
    (modules, found), asked, probed = watched(contents), set(), watch._probed
    modules[0].eval()  # other memory, but the same answers
    assert not found.changed()
    monkeypatch.setattr(watch, "_probed", lambda probe, items: asked.add(probe) or probed(probe, items))
    assert not found.changed()
    assert asked <= {torch.Tensor.storage_offset, *[dynamo.dict_version()] * (sys.version_info >= (3, 13))}


def test_the_words_that_are_found_do_not_depend_on_what_was_freed():
    """A tensor leaves the sizes of the axes that it lacks as the last one in its memory had them."""
    found = []
    for size in range(1, 200):
        others = [torch.empty((size,) * 5, device="meta") for _ in range(16)]
        del others
        found.append(memory.paths.__wrapped__())
    assert torch.Tensor.data_ptr in found[0] and found == found[:1] * len(found)

"""A snapshot of many tensors sees all that one of a single tensor does."""

import pytest
import torch
from torch import nn

from lora_fused._compat import eager, tensor_words
from lora_fused._prepared.store.watch import Snapshot
from support import randn


def flagged():
    eager.mark_unwritten(tensor := randn(4, 4))
    return tensor


def swap_for_an_inference_tensor(tensor):
    with torch.inference_mode():
        other = nn.Parameter(randn(4, 4), requires_grad=False)
    torch.utils.swap_tensors(tensor, other)


CHANGES = {
    "a write": lambda tensor: tensor.mul_(2),
    "a write through .data": lambda tensor: tensor.data.mul_(2),
    "the version alone": torch.autograd.graph.increment_version,
    "other memory": lambda tensor: setattr(tensor, "data", flagged()),
    "moved memory": lambda tensor: (
        tensor.untyped_storage().share_memory_() if tensor.is_cpu else tensor.set_()
    ),
    "a swap": lambda tensor: torch.utils.swap_tensors(tensor, nn.Parameter(flagged())),
}


@pytest.mark.parametrize("is_swept", [True, False])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_one_of_many_tensors(change, is_swept, no_grad, monkeypatch):
    if not is_swept:
        monkeypatch.setattr(tensor_words, "_layout", lambda: None)
    probed, version_of = [], eager.version_of
    monkeypatch.setattr(eager, "version_of", lambda tensor: probed.append(1) or version_of(tensor))
    tensors, seen = [nn.Parameter(randn(4, 4)) for _ in range(40)], Snapshot()
    seen.contents(nn.Identity(), *tensors)
    assert seen.holds()
    probed.clear()
    tensors[3].data_ptr(), seen.forgive_reads()
    assert seen.holds() and bool(probed) != is_swept
    CHANGES[change](tensors[17])
    assert not seen.holds() and not seen.holds()


def test_a_tensor_that_loses_its_counter():
    sweep = tensor_words.Sweep([tensor := nn.Parameter(randn(4, 4))])
    assert (before := sweep.count()) == sweep.count()
    swap_for_an_inference_tensor(tensor)
    assert len({before, sweep.count(), sweep.count()}) == 3

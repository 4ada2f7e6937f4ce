"""A model's CUDA graphs of whole steps. They outlast a call, and share one pool of memory."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._compat import cuda_graphs
from ..._compat.dynamo import Compiled

_MOST_KEPT = 64


def _without_repeats(tensor: Tensor) -> Tensor:
    """An expanded tensor cannot be written to."""
    if 0 not in (strides := tensor.stride()):
        return tensor
    sizes = [size if stride else min(size, 1) for size, stride in zip(tensor.shape, strides, strict=True)]
    return tensor.as_strided(sizes, strides)


def _buffer_like(tensor: Tensor) -> Tensor:
    with torch.inference_mode(False):  # a later call may be outside that mode
        return tensor.new_empty_strided(tensor.shape, tensor.stride())


class Recording:
    """Some inputs are copied to its buffers. It reads the others in place, and keeps none of them alive.

    Each run's outputs last only until the next run of any of the model's recordings.
    """

    def __init__(self, lowered: Compiled, buffers: dict[int, Tensor], device: torch.device) -> None:
        self.graph: torch.cuda.CUDAGraph | None = None
        self._lowered, self._buffers, self._device = lowered, buffers, device
        self._targets = {position: _without_repeats(buffer) for position, buffer in buffers.items()}
        self._outputs: Sequence[Tensor] = ()
        self._is_warm = False

    def run(self, inputs: Sequence[Any], others: "Recordings") -> Sequence[Tensor]:
        for position, target in self._targets.items():
            target.copy_(_without_repeats(inputs[position]))
        if self.graph is None:
            fixed = [self._buffers.get(position, each) for position, each in enumerate(inputs)]
            if not self._is_warm:  # kernels are built and tuned in a first run, which cannot be recorded
                outputs: Sequence[Tensor] = self._lowered(*fixed)
                self._is_warm = True
                return outputs
            self.graph, self._outputs = cuda_graphs.record(self._lowered, fixed, self._device, others.any())
        self.graph.replay()
        return self._outputs


class Recordings:
    def __init__(self) -> None:
        self._kept: OrderedDict[Hashable, Recording] = OrderedDict()  # the one last used comes last

    def any(self) -> torch.cuda.CUDAGraph | None:
        return next((each.graph for each in self._kept.values() if each.graph is not None), None)

    def find(
        self, lowered: Compiled, inputs: Sequence[Any], copied: Sequence[int], device: torch.device
    ) -> Recording:
        """A graph's sizes are among its inputs. So equal numbers and addresses mean equal launches."""
        places: list[Hashable] = [each.data_ptr() if isinstance(each, Tensor) else each for each in inputs]
        for position in copied:
            places[position] = inputs[position].shape, inputs[position].stride()
        if (recording := self._kept.get(key := (lowered, *places))) is None:
            buffers = {position: _buffer_like(inputs[position]) for position in copied}
            recording = self._kept[key] = Recording(lowered, buffers, device)
            if len(self._kept) > _MOST_KEPT:
                self._kept.popitem(last=False)
        self._kept.move_to_end(key)
        return recording

"""Which row of the batch each token of a layer's input belongs to, and which adapters that row uses."""

import enum
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..subclassing import state_of


class RowError(ValueError):
    def __init__(self, layer: nn.Module, cause: str) -> None:
        where = state_of(layer).path
        super().__init__(f"adapter_names: cannot tell which row each token of {where} belongs to: {cause}")


class Unit(enum.Enum):
    """What counts as a row, in the words of an error."""

    ROWS = "the batch on its first axis, {} rows"
    TOKENS = "the {} tokens of the packed sequences"
    MEDIA = "the {} images, videos or pieces of audio on its first axis"
    PATCHES = "on its first axis the patches of {} placeholders"
    UNKNOWN = "an input whose images, videos or audio match the placeholders of its {} prompts"


@dataclass(eq=False)
class Rows:
    """With one row, it holds for the whole batch."""

    slots: Tensor  # [rows], or [rows, stack] if a row may use several adapters; -1 is none
    weights: Tensor | None = None  # of the same shape
    sequences: tuple[Tensor, ...] = ()  # the call's inputs whose tokens a layer may fold into the batch
    unit: Unit = Unit.ROWS
    # [2, rows, summed rank]: for each filter that a row's convolutions use, its adapter's place in the stack
    # and its number in that adapter, or -1. Without it, they work at the rank that there is room for.
    filters: Tensor | None = None

    def entries_in_each(self, count: int, layer: nn.Module, x: Tensor) -> int:
        """How many of x's leading entries belong to each of so many rows."""
        unit, axes = self.unit, x.dim() - x.is_floating_point()
        if count == 1:
            return x.shape[0]
        if unit is Unit.TOKENS:
            if axes in (1, 2) and x.shape[0] * (x.shape[1] if axes == 2 else 1) == count:
                return 1
        elif unit is Unit.PATCHES:
            if x.is_floating_point() and x.shape[0] % count == 0:
                return x.shape[0] // count
        elif unit is not Unit.UNKNOWN and x.dim():
            if x.shape[0] == count:
                return 1
            for sequence in self.sequences:
                if (axes == 1 or unit is Unit.MEDIA) and x.shape[0] == count * sequence.shape[1]:
                    return sequence.shape[1]
        raise RowError(layer, f"its input has shape {tuple(x.shape)}; expected {unit.value.format(count)}")

    def split(self, layer: nn.Module, x: Tensor) -> Tensor:
        """[rows, tokens] for tokens, and [rows, tokens, features] for activations."""
        count = self.slots.shape[0]
        if self.unit is Unit.ROWS and x.dim() == 3 and x.shape[0] == count and x.is_floating_point():
            return x  # each op that is traced, in each layer, adds to the first call's wait
        if count != 1:
            self.entries_in_each(count, layer, x)
        length = 1 if self.unit is Unit.TOKENS and count != 1 else -1
        return x.reshape(count, length, x.shape[-1]) if x.is_floating_point() else x.reshape(count, length)

    def at_once(self, device: torch.device) -> tuple[Tensor, Tensor | None]:
        """The slots and the weights of all of each row's adapters. The graph is one for any stack size."""
        return _on(self.slots, device), None if self.weights is None else _on(self.weights, device)

    def columns(self, device: torch.device) -> list[tuple[Tensor, Tensor | None]]:
        """Those of each row's first adapter, then of its second, ..."""
        slots, weights = self.at_once(device)
        if slots.dim() == 1:
            return [(slots, weights)]
        return [(slots[:, i], None if weights is None else weights[:, i]) for i in range(slots.shape[1])]


def _on(tensor: Tensor, device: torch.device) -> Tensor:
    """Siblings share a launch only if they read the same weights, and each `to` would be a new node."""
    return tensor if tensor.device == device else tensor.to(device)


def own(stack: Tensor, slots: Tensor) -> Tensor:
    """Each slot's matrix. Masking these, not the product, keeps a NaN from the other rows' gradients too."""
    return torch.where((slots >= 0)[..., None, None], stack[slots], 0)


def scaled(scales: Tensor, slots: Tensor, weights: Tensor | None) -> Tensor:
    scale = scales[slots][..., None, None]
    return scale if weights is None else scale * weights[..., None, None]

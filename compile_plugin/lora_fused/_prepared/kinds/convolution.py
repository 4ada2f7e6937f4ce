"""LoRA on a convolution. Rows become the groups of a convolution, so each has its own adapter's filters."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from ..._compat import peft
from ..store.slots import Use
from ..store.watch import Snapshot
from ..subclassing import plain_forward
from .kind import Operands, Reason
from .linear import LinearLora, LinearOperands, Stacked
from .rows import RowError, Rows, Unit, own, scaled

_PLAIN = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_BY_AXES = {1: F.conv1d, 2: F.conv2d, 3: F.conv3d}


class Window(NamedTuple):
    size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...] | str
    dilation: tuple[int, ...]
    padding_mode: str


def _window_of(module: Any) -> Window:
    mode = module.padding_mode if any(module.padding) else "zeros"
    return Window(module.kernel_size, module.stride, module.padding, module.dilation, mode)


def _own_filters(stack: Tensor, slots: Tensor) -> Tensor:
    return own(stack.flatten(2), slots).view(-1, *stack.shape[2:])


@dataclass(eq=False, slots=True)
class ConvolutionOperands:
    adapters: Stacked
    biases: Tensor | None
    window: Window

    def apply(self, layer: peft.LoraLayer, rows: Rows, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        count, is_batched = rows.slots.shape[0], x.dim() == len(self.window.size) + 2
        if count != 1 and (rows.unit is Unit.TOKENS or not is_batched):
            raise RowError(layer, "a convolution needs each sequence or image in a row of its own")
        if x.numel() == 0 or not is_batched or not self.adapters.takes(x):
            return NotImplemented
        each = rows.entries_in_each(count, layer, x)
        total = base = layer.base_layer(x, *args, **kwargs)
        for slots, weights in rows.columns(x.device):
            kept = self.adapters.dropped(x.unflatten(0, (count, each)), slots)
            delta = self._convolved(kept.transpose(0, 1).flatten(1, 2), slots).unflatten(1, (count, -1))
            scale = scaled(self.adapters.scales, slots, weights).view(count, *[1] * (x.dim() - 1))
            total = total + (delta * scale).to(delta.dtype).transpose(0, 1).flatten(0, 1)
        return total.to(base.dtype)

    def _convolved(self, x: Tensor, slots: Tensor) -> Tensor:
        """With the rows' channels side by side."""
        size, stride, padding, dilation, mode = self.window
        if mode != "zeros":
            x, padding = F.pad(x, [int(side) for side in padding[::-1] for _ in range(2)], mode), "valid"
        convolve, count = _BY_AXES[len(size)], slots.shape[0]
        a, b = (_own_filters(stack, slots) for stack in (self.adapters.a, self.adapters.b))
        bias = None if self.biases is None else own(self.biases[:, None], slots).flatten()
        return convolve(convolve(x, a, None, stride, padding, dilation, count), b, bias, groups=count)


class Convolution(LinearLora):
    @staticmethod
    def claims(layer: nn.Module) -> bool:
        return peft.computes_as_convolution(plain_forward(layer))

    def check_layer(self, seen: Snapshot) -> Reason | None:
        base = self.layer.get_base_layer()
        seen.dicts(vars(base))
        if type(base) not in _PLAIN:
            return Reason(f"a {type(base).__name__} may do more than a plain convolution")
        if base.groups != 1:
            return Reason("its convolution has groups")
        if isinstance(base.padding, str) and base.padding_mode != "zeros":
            return Reason(f"its padding is both {base.padding!r} and {base.padding_mode!r}")
        return super().check_layer(seen)

    def _is_plain(self, a: nn.Module, b: nn.Module, seen: Snapshot) -> bool:
        base: Any = self.layer.get_base_layer()
        seen.dicts(vars(base))
        if not (type(a) is type(b) is type(base) and a.bias is None and a.groups == b.groups == 1):
            return False
        if any(callable(value) for module in (a, b) for value in vars(module).values()):
            return False  # a method was replaced, as for images that tile on one axis
        ones = (1,) * len(base.kernel_size)
        pointwise = Window(ones, ones, (0,) * len(ones), ones, "zeros")
        return (_window_of(a), _window_of(b)) == (_window_of(base), pointwise)

    def shapes(self, rank: int) -> dict[str, tuple[int, ...]]:
        shapes, size = super().shapes(rank), self.layer.get_base_layer().kernel_size
        return {"a": (*shapes["a"], *size), "b": (*shapes["b"], *[1] * len(size))}

    def _put_addresses(self, slot: int, name: str | None) -> None:
        pass

    def _format(self, use: Use) -> None:
        """No kernel reads filters by address."""

    def operands(self, use: Use) -> Operands | None:
        linear = super().operands(use)
        if not isinstance(linear, LinearOperands) or not isinstance(linear.adapters, Stacked):
            return None
        biases = None if linear.biases is None else linear.biases[0]
        return ConvolutionOperands(linear.adapters, biases, _window_of(self.layer.get_base_layer()))

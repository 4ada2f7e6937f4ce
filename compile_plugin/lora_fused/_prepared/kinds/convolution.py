"""LoRA on a convolution. Rows become the groups of a convolution, so each has its own adapter's filters."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lora_fused_kernels.lora.convolution import convolve_any_rank, convolve_rows

from ..._compat import peft
from ..store.slots import Use
from ..store.watch import Snapshot
from ..subclassing import plain_forward
from .kind import Operands, Reading, Reason
from .linear import LinearLora, LinearOperands, Stacked, autocast_dtype
from .rows import RowError, Rows, Unit, own, scaled

_PLAIN = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


class Window(NamedTuple):
    size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...] | str
    dilation: tuple[int, ...]
    padding_mode: str

    def ready(self, x: Tensor) -> tuple[Tensor, list[list[int]]]:
        """The input, with any padding other than zeros, and then the stride, padding and dilation to use."""
        none = [0] * len(self.size)
        sides = (
            {"same": [], "valid": none}[self.padding] if isinstance(self.padding, str) else [*self.padding]
        )
        if self.padding_mode != "zeros":
            x, sides = F.pad(x, [side for side in sides[::-1] for _ in range(2)], self.padding_mode), none
        return x, [[*self.stride], sides, [*self.dilation]]


def _window_of(module: Any) -> Window:
    mode = module.padding_mode if any(module.padding) else "zeros"
    return Window(module.kernel_size, module.stride, module.padding, module.dilation, mode)


def _own_filters(stack: Tensor, slots: Tensor) -> Tensor:
    return own(stack.flatten(2), slots).view(-1, *stack.shape[1:])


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
        base = layer.base_layer(x, *args, **kwargs)
        total, by_row = base.unflatten(0, (count, each)), (count, 1, -1, *[1] * len(self.window.size))
        filters = None if x.requires_grad and torch.is_grad_enabled() else rows.filters
        for slots, weights in rows.columns(x.device) if filters is None else [rows.at_once(x.device)]:
            scales = scaled(self.adapters.scales, slots, weights)
            if filters is None:
                delta, scale = self._one(x.unflatten(0, (count, each)), slots), scales
            else:
                delta, scale = self._all(x, slots, scales.flatten(1), filters.to(x.device), base.shape)
            total = total + (delta.unflatten(0, (count, each)) * scale.view(by_row)).to(delta.dtype)
            if self.biases is not None:
                biases = own(self.biases[:, None], slots) * scales
                total = total + biases.flatten(1, -2).sum(1).view(by_row)
        return total.flatten(0, 1).to(base.dtype)

    def _one(self, x: Tensor, slots: Tensor) -> Tensor:
        """Each row's adapter, with all the rank that the stacks have."""
        x, window = self.window.ready(self.adapters.dropped(x, slots).flatten(0, 1))
        a, b = (_own_filters(stack, slots) for stack in (self.adapters.a, self.adapters.b))
        return convolve_rows(x, a, b, None, *window)

    def _all(
        self, x: Tensor, slots: Tensor, scales: Tensor, filters: Tensor, shape: torch.Size
    ) -> tuple[Tensor, Tensor]:
        """Each row's adapters as one of their summed rank, and the scale that is left to apply."""
        a, b, (places, numbers) = self.adapters.a, self.adapters.b.movedim(2, 1), filters
        slots, scales = slots.reshape(len(scales), -1).gather(1, places), scales.gather(1, places)
        is_used = (slots >= 0) & (numbers >= 0) & (numbers < a.shape[1]) & (scales != 0)
        numbers, scales = torch.where(is_used, numbers, 0), torch.where(is_used, scales, 0)
        dtype, is_used = autocast_dtype(a.dtype, x.device), is_used.view(*is_used.shape, *[1] * (a.dim() - 2))
        a, b = (torch.where(is_used, stack[slots, numbers], 0).to(dtype) for stack in (a, b))
        # A gate above 1 could take the rank-sized product out of float16's range.
        largest = scales.abs().amax(1, keepdim=True)
        gate = torch.where(scales != 0, scales / largest, 0)
        x, window = self.window.ready(x.to(dtype))
        return convolve_any_rank(x, a, b.movedim(1, 2).contiguous(), gate, *window, shape), largest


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

    def check(self, name: str, seen: Snapshot) -> Reason | Reading:
        found = super().check(name, seen)
        return found._replace(filters=found.needs.rank) if isinstance(found, Reading) else found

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

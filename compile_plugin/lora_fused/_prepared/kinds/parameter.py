"""LoRA through `target_parameters` on a matrix that its module hands to `F.linear`, such as a router's."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..._compat import eager, peft
from ..store.slots import Use
from ..store.watch import Snapshot
from ..subclassing import has_own_forward, plain_class, plain_forward
from .kind import Operands, Reason
from .linear import ByAddress, LinearLora, LinearOperands, Stacked
from .linear_uses import CASTS, is_only_a_linear_weight
from .rows import Rows

_PLAIN_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def is_plain_weight(weight: object) -> bool:
    is_here = isinstance(weight, Tensor) and eager.owns_memory(weight) and not weight.is_meta
    return is_here and getattr(weight, "dtype", None) in _PLAIN_DTYPES


class Parameter(LinearLora):
    """What the kinds of adapted parameter share."""

    @staticmethod
    def claims(layer: nn.Module) -> bool:
        return plain_forward(layer) is peft.ParameterWrapper.forward

    def check_layer(self, seen: Snapshot) -> Reason | None:
        layer, base = self.layer, self.layer.get_base_layer()
        super().check_layer(seen)
        seen.dicts(vars(base), eager.parameters_of(base), eager.children_of(base))
        weight = eager.parameters_of(base).get(layer.parameter_name)
        if weight is None or has_own_forward(base):
            return Reason("its module has a parametrisation, or a forward that was replaced")
        seen.addresses(weight)
        if not is_plain_weight(weight):
            return Reason("its parameter is quantised, sharded or offloaded")
        is_alone = layer.base_layer is base or peft.wraps_a_wrapper(layer)
        if not is_alone or any(map(peft.is_adapted, base.modules())):
            return Reason("its module is adapted in another way too")
        if any(each is weight for part in base.children() for each in part.parameters()):
            return Reason("a part of its module shares the parameter, but not its adapters")
        return None

    def _base_dtype(self) -> torch.dtype:
        return self.layer.get_param().dtype


class _Adapting(TorchFunctionMode):
    """Adds the adapters to each `F.linear` of one weight, cast or not."""

    def __init__(self, weight: Tensor, adapt: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__()
        self._weights, self._adapt = [weight], adapt

    def _is_the_weight(self, value: object) -> bool:
        return any(value is weight for weight in self._weights)

    def __torch_function__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        out = func(*args, **(kwargs or {}))
        if func is F.linear and len(args) > 1 and self._is_the_weight(args[1]):
            return self._adapt(args[0], out)
        if func.__name__ in CASTS and args and self._is_the_weight(args[0]):
            self._weights.append(out)
        return out


@dataclass(eq=False, slots=True)
class ParameterOperands:
    adapters: ByAddress | Stacked

    def apply(self, layer: peft.ParameterWrapper, rows: Rows, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if x.numel() == 0 or not self.adapters.takes(x):
            return NotImplemented

        def adapt(inputs: Tensor, base: Tensor) -> Tensor:
            tokens = rows.split(layer, inputs)
            total = base.reshape(*tokens.shape[:2], base.shape[-1])
            for slots, weights in self.adapters.steps(rows, x.device):
                total = self.adapters.add(total, tokens, slots, weights)
            return total.to(base.dtype).reshape(base.shape)

        with _Adapting(layer.get_param(), adapt):
            return layer.base_layer(x, *args, **kwargs)


class LinearParameter(Parameter):
    def check_layer(self, seen: Snapshot) -> Reason | None:
        base, name = self.layer.get_base_layer(), self.layer.parameter_name
        if reason := super().check_layer(seen):
            return reason
        if self.layer.get_param().dim() != 2 or not is_only_a_linear_weight(plain_class(base), name):
            return Reason(f"a {type(base).__name__} may use {name} other than as the weight of F.linear")
        return None

    def operands(self, use: Use) -> Operands | None:
        linear = super().operands(use)
        return ParameterOperands(linear.adapters) if isinstance(linear, LinearOperands) else None

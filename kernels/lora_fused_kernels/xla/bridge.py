"""The one module where torch_xla meets JAX. Everything behind it is a pure function of JAX arrays."""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch import Tensor
from torch_xla.core.xla_builder import call_jax

from .setup import wants_pallas

_ARRAY = object()
_INT32 = torch.iinfo(torch.int32)
_PRECISIONS = {"highest": "highest", "high": "high", "medium": "default"}


def call(name: str, args: Sequence[Any], grads: Sequence[Tensor] = (), needs: Sequence[bool] = ()) -> Any:
    """`name` is a function below this package, as "module:function". All but the tensors is static.

    With `grads`, one for each result, it returns the gradients of the tensors that `needs` marks.
    """
    leaves, structure = jax.tree.flatten(list(args))
    tensors = [_in_32_bits(leaf) for leaf in leaves if isinstance(leaf, Tensor)]
    statics = tuple(_ARRAY if isinstance(leaf, Tensor) else leaf for leaf in leaves)
    if any(getattr(leaf, "dtype", leaf) is torch.float64 for leaf in leaves):
        raise TypeError("lora_fused: XLA devices have no float64 kernels; cast the operands to float32")
    settings = _PRECISIONS[torch.get_float32_matmul_precision()], wants_pallas()
    return call_jax(_closure(name, structure, statics, tuple(needs), settings), (tensors, list(grads)))


def _in_32_bits(tensor: Tensor) -> Tensor:
    """JAX has no int64. Clamped first, an index that is out of range stays so."""
    return tensor.clamp(_INT32.min, _INT32.max).int() if tensor.dtype == torch.int64 else tensor


def _for_jax(static: Any) -> Any:
    return jnp.dtype(str(static).removeprefix("torch.")) if isinstance(static, torch.dtype) else static


# Never emptied: `call_jax` knows a function by its address, and remembers one structure of results for it.
@functools.cache
def _closure(
    name: str, structure: Any, statics: tuple[Any, ...], needs: tuple[bool, ...], settings: tuple[str, bool]
) -> Callable[..., Any]:
    module, _, attribute = name.partition(":")
    function = getattr(importlib.import_module(f"..{module}", __package__), attribute)

    def forward(arrays: Sequence[jax.Array]) -> Any:
        given = iter(arrays)
        return function(*structure.unflatten(next(given) if s is _ARRAY else _for_jax(s) for s in statics))

    def backward(arrays: Sequence[jax.Array], grads: list[jax.Array]) -> Any:
        def of_some(*some: jax.Array) -> Any:
            given = iter(some)
            return list(forward([next(given) if need else a for a, need in zip(arrays, needs, strict=True)]))

        return jax.vjp(of_some, *(a for a, need in zip(arrays, needs, strict=True) if need))[1](grads)

    def run(arrays: Sequence[jax.Array], grads: list[jax.Array]) -> Any:
        with jax.default_matmul_precision(settings[0]), jax.named_scope(f"lora_fused_{attribute}"):
            return backward(arrays, grads) if needs else forward(arrays)

    return run

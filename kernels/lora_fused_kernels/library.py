"""The `torch.ops.lora_fused` namespace, and what every family asks about a device."""

import contextlib
import functools
import importlib.util
import sys
from collections.abc import Callable
from typing import Any

import torch

from .xla import setup

LIBRARY = torch.library.Library("lora_fused", "DEF")
HALF_DTYPES = (torch.float16, torch.bfloat16)
FLOAT_DTYPES = (*HALF_DTYPES, torch.float32, torch.float64)
INDEX_DTYPES = (torch.int32, torch.int64)

# How an op runs, as the report names it.
TRITON = "triton"
TRAINING = "triton, with a fused backward"
GROUPED = "grouped matmuls"
PLAIN = "plain PyTorch"
SHARDED = "on each rank's shards"
JAX = "jax"
DECOMPOSED = "decomposed"


def call_on_xla(function: str, args: Any, *backward: Any) -> Any:
    """torch_xla and jax are first imported here."""
    setup.require()
    from .xla import bridge

    return bridge.call(function, args, *backward)


def define_opaque(schema: str, run: Callable[..., Any], fake: Callable[..., Any], xla: str = "") -> Any:
    """An op that compilers call as it is. `custom_op` would add a Python layer to each call.

    `xla` names a JAX function of the same arguments, as "module:function". The op keeps `run` as its
    attribute `directly`, for generated code to call.
    """
    name = LIBRARY.define(schema, tags=(torch.Tag.needs_exact_strides,))
    LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    if xla:
        LIBRARY.impl(name, lambda *args: call_on_xla(xla, args), "XLA")
    torch.library.register_fake(f"lora_fused::{name}", fake, lib=LIBRARY)
    op = getattr(torch.ops.lora_fused, name).default
    op.directly = run
    return op


def define_composite(schema: str, run: Callable[..., Any]) -> Any:
    """An op that compilers and autograd trace through."""
    LIBRARY.define(schema)
    name = schema.partition("(")[0]
    LIBRARY.impl(name, run, "CompositeImplicitAutograd")
    name, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.lora_fused, name), overload or "default")


@functools.cache
def _triton_installed() -> bool:
    return importlib.util.find_spec("triton") is not None


@functools.cache
def _has_matrix_units(device: torch.device) -> bool:
    return bool(torch.version.hip) or torch.cuda.get_device_capability(device) >= (8, 0)


def uses_triton(device: torch.device, *dtypes: torch.dtype) -> bool:
    if device.type != "cuda" or torch.float64 in dtypes:
        return False
    return _triton_installed() and _has_matrix_units(device)


def has_grouped_mm(device: torch.device) -> bool:
    """Elsewhere torch's `grouped_mm` waits for the host, which a CUDA graph cannot."""
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    has_kernel = is_nvidia and torch.cuda.get_device_capability(device)[0] in (9, 10)
    return has_kernel and hasattr(torch.nn.functional, "grouped_mm")


def implementation_on(device: torch.device, otherwise: str, *dtypes: torch.dtype) -> str:
    """How an op runs that has a kernel for every accelerator."""
    return JAX if device.type == "xla" else TRITON if uses_triton(device, *dtypes) else otherwise


def is_dtensor(value: object) -> bool:
    """Importing the class takes a second, and until someone has, there is none of it."""
    module = sys.modules.get("torch.distributed.tensor")
    return isinstance(value, getattr(module, "DTensor", ()))


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Our ops are told their dtypes, so the caller's autocast must not choose again inside them."""
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()

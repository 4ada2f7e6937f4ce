"""Whether this environment can run the JAX kernels, and which of them the user asks for."""

import functools
import importlib
import os
import re
from importlib import metadata

import torch

_CURE = 'In a clone of lora-fused, run `pip install ".[xla]"`, which installs versions that work together.'


def wants_pallas() -> bool:
    return os.environ.get("LORA_FUSED_PALLAS", "0") not in ("", "0")


def _release(version: str) -> list[str]:
    return version.split(".")[:2]


def _import_fault(module: str) -> str | None:
    try:
        importlib.import_module(module)
    except Exception as error:  # a library built for other versions can raise anything
        return f"{module} cannot be imported ({type(error).__name__}: {error})"
    return None


def _torch_xla_fault() -> str | None:
    # Versions first: importing a torch_xla that was built for another torch can end the process.
    version = metadata.version("torch_xla")
    if _release(version) != _release(torch.__version__):
        return f"torch_xla {version} does not work with torch {torch.__version__}"
    return _import_fault("torch_xla")


def _jax_fault() -> str | None:
    """torch_xla compiles what JAX emits, so it names the release that it understands."""
    for name, wanted in re.findall(
        r"^(jax|jaxlib)==([\d.]+)", "\n".join(metadata.requires("torch_xla") or ()), re.M
    ):
        if _release(found := metadata.version(name)) != _release(wanted):
            return f"torch_xla needs {name} {wanted}, not {found}"
    metadata.version("flax")
    return _import_fault("jax") or _import_fault("torchax.interop")


@functools.cache
def _problem(with_jax: bool) -> str | None:
    """What is missing or mismatched, and the cure."""
    try:
        fault = _torch_xla_fault() or (_jax_fault() if with_jax else None)
    except metadata.PackageNotFoundError as error:
        fault = f"{error.name} is not installed"
    return fault and f"{fault}. {_CURE}"


def require(with_jax: bool = True) -> None:
    if found := _problem(with_jax):
        raise ImportError(f"lora_fused on XLA: {found}")

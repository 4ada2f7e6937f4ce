"""vLLM's LoRA kernels, from an installed vLLM or from the files of its wheel (`make peers`)."""

import importlib
import importlib.util
import os
import sys
import types
from pathlib import Path
from typing import Any

import torch

FOLDER = Path(os.environ.get("LORA_FUSED_PEERS", ".peers"))
_KERNELS = "vllm.lora.ops.triton_ops"


class _Platform:
    def is_cuda(self) -> bool:
        return torch.version.hip is None

    def has_device_capability(self, capability: int) -> bool:
        return torch.cuda.get_device_capability() >= divmod(capability, 10)

    def is_device_capability(self, capability: int) -> bool:
        return torch.cuda.get_device_capability() == divmod(capability, 10)


class _Silent:
    def __getattr__(self, name: str) -> Any:
        return lambda *args, **kwargs: None


def _stand_in_for_the_rest_of_vllm() -> None:
    """vLLM pins its own torch, but its kernel files need only these names from the package."""
    import triton

    names: dict[str, dict[str, Any]] = {
        "vllm.envs": {
            "VLLM_BATCH_INVARIANT": False,
            "VLLM_TUNED_CONFIG_FOLDER": None,
            "VLLM_LORA_DISABLE_PDL": False,
            "VLLM_LORA_ENABLE_DUAL_STREAM": False,
        },
        "vllm.logger": {"init_logger": lambda name: _Silent()},
        "vllm.platforms": {"current_platform": _Platform()},
        "vllm.triton_utils": {"triton": triton, "tl": triton.language},
        "vllm.utils.math_utils": {"next_power_of_2": triton.next_power_of_2},
        "vllm.utils.torch_utils": {
            "direct_register_custom_op": lambda **kwargs: None,
            "async_tensor_h2d": lambda data, dtype, device: torch.tensor(data, dtype=dtype, device=device),
        },
        _KERNELS: {},
    }
    for name, contents in names.items():
        parts = name.split(".")
        for depth in range(1, len(parts) + 1):
            module = sys.modules.setdefault(".".join(parts[:depth]), types.ModuleType(parts[depth - 1]))
            module.__path__ = [str(FOLDER.joinpath(*parts[:depth]))]
        vars(module).update(contents)


def vllm_is_available() -> bool:
    return FOLDER.joinpath(*_KERNELS.split(".")).is_dir() or importlib.util.find_spec("vllm") is not None


def load_vllm() -> types.SimpleNamespace:
    if FOLDER.joinpath("vllm").is_dir():
        _stand_in_for_the_rest_of_vllm()
    return types.SimpleNamespace(
        settings=importlib.import_module("vllm.envs"),
        shrink=importlib.import_module(f"{_KERNELS}.lora_shrink_op")._lora_shrink,
        expand=importlib.import_module(f"{_KERNELS}.lora_expand_op")._lora_expand,
        metadata=importlib.import_module(f"{_KERNELS}.lora_kernel_metadata").LoRAKernelMeta,
    )

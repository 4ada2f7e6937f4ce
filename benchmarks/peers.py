"""Other libraries' kernels, installed or as files of their wheels (`make peers`)."""

import contextlib
import dataclasses
import functools
import importlib
import importlib.util
import logging
import os
import sys
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

FOLDER = Path(os.environ.get("LORA_FUSED_PEERS", ".peers"))
_KERNELS = "vllm.lora.ops.triton_ops"


class _Platform:
    def is_cuda(self) -> bool:
        return torch.version.hip is None

    def is_cuda_alike(self) -> bool:
        return True

    def is_xpu(self) -> bool:
        return False

    def num_compute_units(self, device: int) -> int:
        return torch.cuda.get_device_properties(device).multi_processor_count

    def has_device_capability(self, capability: int) -> bool:
        return torch.cuda.get_device_capability() >= divmod(capability, 10)

    def is_device_capability(self, capability: int) -> bool:
        return torch.cuda.get_device_capability() == divmod(capability, 10)

    def fp8_dtype(self) -> torch.dtype:
        return torch.float8_e4m3fn


class _Silent:
    def __getattr__(self, name: str) -> Any:
        return lambda *args, **kwargs: None


def _stand_in_for_the_rest_of_vllm() -> None:
    """vLLM pins its own torch, but its kernel files need only these names from the package."""
    import triton

    from lora_fused_kernels.gpu.hardware import hardware

    names: dict[str, dict[str, Any]] = {
        "vllm.envs": {
            "VLLM_BATCH_INVARIANT": False,
            "VLLM_TUNED_CONFIG_FOLDER": None,
            "VLLM_LORA_DISABLE_PDL": False,
            "VLLM_LORA_ENABLE_DUAL_STREAM": False,
        },
        "vllm.distributed": dict.fromkeys(
            f"tensor_model_parallel_all_{each}" for each in ("gather", "reduce")
        ),
        "vllm.logger": {"init_logger": lambda name: _Silent()},
        "vllm.platforms": {"current_platform": _Platform()},
        "vllm.triton_utils": {"triton": triton, "tl": triton.language},
        "vllm.utils.math_utils": {"next_power_of_2": triton.next_power_of_2},
        "vllm.utils.mem_utils": {
            "get_max_shared_memory_bytes": lambda device: hardware(torch.device("cuda", device)).shared_memory
        },
        "vllm.utils.torch_utils": {
            "direct_register_custom_op": lambda **kwargs: None,
            "async_tensor_h2d": lambda data, dtype, device: torch.tensor(data, dtype=dtype, device=device),
        },
        _KERNELS: {},
        "vllm.v1.attention.ops": {},
    }
    _stand_in(names)


def _stand_in(names: dict[str, dict[str, Any]]) -> None:
    """Modules with just these names, whose submodules come from the wheel's files."""
    for name, contents in names.items():
        parts = name.split(".")
        for depth in range(1, len(parts) + 1):
            module = sys.modules.setdefault(
                ".".join(parts[:depth]), types.ModuleType(".".join(parts[:depth]))
            )
            module.__path__ = [str(FOLDER.joinpath(*parts[:depth]))]
        vars(module).update(contents)


@contextlib.contextmanager
def _standing_in(names: dict[str, dict[str, Any]]) -> Iterator[None]:
    """For a peer's imports alone, since others may need the real modules."""
    real = {name: sys.modules.pop(name) for name in names if name in sys.modules}
    _stand_in(names)
    try:
        yield
    finally:
        for name in names:
            del sys.modules[name]
        sys.modules.update(real)


def is_available(package: str) -> bool:
    return FOLDER.joinpath(package).is_dir() or importlib.util.find_spec(package) is not None


def load_vllm() -> types.SimpleNamespace:
    if FOLDER.joinpath("vllm").is_dir():
        _stand_in_for_the_rest_of_vllm()
    return types.SimpleNamespace(
        settings=importlib.import_module("vllm.envs"),
        shrink=importlib.import_module(f"{_KERNELS}.lora_shrink_op")._lora_shrink,
        expand=importlib.import_module(f"{_KERNELS}.lora_expand_op")._lora_expand,
        metadata=importlib.import_module(f"{_KERNELS}.lora_kernel_metadata").LoRAKernelMeta,
        merge=importlib.import_module("vllm.v1.attention.ops.triton_merge_attn_states").merge_attn_states,
    )


def load_vllm_moe() -> Callable[..., None]:
    if FOLDER.joinpath("vllm").is_dir():
        _stand_in_for_the_rest_of_vllm()
    return importlib.import_module(f"{_KERNELS}.fused_moe_lora_op")._fused_moe_lora


def load_flashinfer() -> types.ModuleType:
    if FOLDER.joinpath("flashinfer").is_dir():
        needs = {
            "get_compute_capability": torch.cuda.get_device_capability,
            "GPUArchitectureError": RuntimeError,
        }
        _stand_in({"flashinfer.utils": needs, "flashinfer.triton.kernels": {}})
    return importlib.import_module("flashinfer.triton.cascade")


def load_flag_gems() -> types.ModuleType:
    """Its `libentry` only speeds up a launch on the host, which a CUDA graph's replay skips anyway."""
    if FOLDER.joinpath("flag_gems").is_dir():
        _stand_in(
            {
                "flag_gems.runtime": {"torch_device_fn": torch.cuda},
                "flag_gems.utils": {"libentry": lambda: lambda kernel: kernel},
                "flag_gems.utils.triton_lang_helper": {"use_tl_extra": lambda function: function},
                "flag_gems.ops": {},
            }
        )
    return importlib.import_module("flag_gems.ops.embedding")


class _KeywordRecord:
    def __init_subclass__(cls, frozen: bool = False, kw_only: bool = False) -> None:
        dataclasses.dataclass(frozen=frozen, kw_only=kw_only)(cls)


def _sglang_plans(plan: Any, architecture: str) -> types.SimpleNamespace:
    """Its table of plans, read without pydantic."""
    enums = {"a_family": plan.AFamily, "b_family": plan.BFamily, "overlap": plan.Overlap}
    rows = []
    for given in plan._read_table(f"{architecture}.plans.json")["rows"]:
        row = types.SimpleNamespace(**dict.fromkeys(plan._PlanRowModel.__annotations__) | given)
        spec = {key: enums[key](value) if key in enums else value for key, value in (row.spec or {}).items()}
        row.phase, row.spec = row.phase and plan.Phase(row.phase), types.SimpleNamespace(model_dump=spec.copy)
        rows.append(row)
    return types.SimpleNamespace(rows=rows)


def _import_sglang_from_its_files() -> None:
    _stand_in(
        {
            "sglang.kernels.jit.utils": {
                "is_arch_support_pdl": lambda: _Platform().has_device_capability(90)
            },
            "sglang.kernels.ops.lora.moe.virtual_experts": {"_align_block_size_jit": None},
            "sglang.srt.environ": {"envs": types.SimpleNamespace(SGLANG_LORA_DENSE_CONFIG_DIR=_Silent())},
            "sglang.srt.hf_transformers": {"AutoConfig": object},
            "sglang.srt.lora.lora_config": {
                "PRESERVED_LORA_TARGET_NAMES": set(),
                "get_normalized_target_modules": None,
            },
            "sglang.srt.model_executor.forward_batch_info": {"ForwardBatch": object},
        }
    )
    unchecked = {"BaseModel": object, "ConfigDict": dict, "Field": dict, "model_validator": lambda mode: id}
    with _standing_in({"pydantic": unchecked, "msgspec": {"Struct": _KeywordRecord}}):
        plan: Any = importlib.import_module("sglang.srt.lora.dense.plan")
        plan.load_plans = functools.cache(functools.partial(_sglang_plans, plan))
        importlib.import_module("sglang.srt.lora.dense.runner")
    # Its Triton code then builds the routes that its CUDA code would. That is outside the step.
    routing: Any = sys.modules["sglang.kernels.ops.lora.common.routing"]
    routing._LARGE_ROUTE_MIN_PAIRS = routing._SMALL_ROUTE_MAX_PAIRS + 1


def load_sglang() -> types.SimpleNamespace:
    if FOLDER.joinpath("sglang").is_dir():
        _import_sglang_from_its_files()
    dense = importlib.import_module("sglang.srt.lora.dense.runner")
    return types.SimpleNamespace(
        runner=dense.DenseLoraRunner,
        workspace=dense.LoraWorkspace,
        phase=dense.Phase,
        kind=dense.DenseLoraKind,
        overlap=dense.Overlap,
    )


def load_axolotl() -> types.ModuleType:
    """It needs bitsandbytes only for quantised weights."""
    if not FOLDER.joinpath("axolotl").is_dir():
        return importlib.import_module("axolotl.kernels.lora")
    _stand_in(
        {
            "axolotl.kernels.quantize": {"dequantize": lambda weight, quant_state=None: weight},
            "axolotl.utils.logging": {"get_logger": logging.getLogger},
        }
    )
    with _standing_in({"bitsandbytes": {}, "bitsandbytes.functional": {"QuantState": object}}):
        return importlib.import_module("axolotl.kernels.lora")

"""A `torch.compile` backend that fuses LoRA adapters: `torch.compile(model, backend="lora_fused")`."""

from . import ops
from ._api import compile, prepare, unprepare
from ._inspection.explain import explain
from ._inspection.report import Report, capture

__all__ = ["Report", "capture", "compile", "explain", "ops", "prepare", "unprepare"]

"""A `torch.compile` backend that fuses LoRA adapters: `torch.compile(model, backend="lora_fused")`."""

from . import ops
from ._explain import explain
from ._report import Report, capture

__all__ = ["Report", "capture", "explain", "ops"]

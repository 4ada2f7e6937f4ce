"""A sweep in search of any row on which Inductor beats us. The full product would compile for too long."""

import torch

from .shapes import Shape

RANKS = (8, 32, 128, 256)
TOKENS, CPU_TOKENS = (1, 64, 512, 2048, 16384), (1, 16, 128, 512)
# Copies of a layer's weights, together at least twice the size of the L2 cache.
_COPIES = {"Llama-3-8B": 2, "Flux": 2, "SDXL": 3, "BERT": 8}
_F32, _BF16, _F16 = torch.float32, torch.bfloat16, torch.float16
# The stack, the adapters' dtype and the base's.
_KINDS = [(3, _F32, _BF16), (1, _F32, _BF16), (3, _BF16, _BF16), (1, _BF16, _BF16)]
_CPU_KINDS = [(3, _F32, _F32), (1, _F32, _BF16), (1, _F32, _F32), (3, _BF16, _BF16)]
Kind = tuple[int, torch.dtype, torch.dtype]


def _shape(model: str, rank: int, kind: Kind, device: str = "cuda") -> Shape:
    (stack, dtype, base_dtype), copies = kind, _COPIES[model] if device == "cuda" else 2
    return Shape(1, model, rank, dtype, stack, base_dtype, consumed=True, copies=copies, device=device)


def _latin_square(models: list[str], kinds: list[Kind], device: str) -> list[Shape]:
    """Every model meets every rank and every kind, and no rank meets a kind twice."""
    return [
        _shape(model, rank, kinds[(row + column) % len(kinds)], device)
        for row, model in enumerate(models)
        for column, rank in enumerate(RANKS)
    ]


GPU = [
    _shape("Llama-3-8B", 32, (1, _F32, _F16)),
    *_latin_square(list(_COPIES), _KINDS, "cuda"),
    _shape("SDXL", 128, (1, _F16, _F16)),
]
CPU = _latin_square(["SmolLM2-135M", "BERT"], _CPU_KINDS, "cpu")

"""The arguments of a fused projection, which every implementation takes in the same form."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .four_bits import FourBits

# Separate adapters are kernel arguments, and a launch takes 4 KB of those.
MAX_SEPARATE_ADAPTERS = 32
MAX_SIBLINGS = 3


class Projection(NamedTuple):
    """Sibling projections of one input `x`, which is [tokens, in]. For each sibling:

        out = x @ weight.T + bias + addend + sum of scale * (((x @ a.T) * gate) @ b.T + b_bias)

    `weights` and `addends` have an item for each sibling, or are empty; at most one of them is filled.
    `a`, `b`, `scales`, `gates` and `b_biases` hold the same number of adapters for each sibling in turn.

    Without `slots` every token uses every adapter. With it, tokens fall into `len(slots)` equal rows, and a
    row uses the adapter that its slot numbers, or none for -1. The adapters may then be one bank for each
    sibling, with a leading slot axis. A gate is float32 [rows, rank], with rows of its own; a bank's gate may
    have the slot axis too. `dropouts`, if given, has each adapter's rate for its own view of `x`.

    In place of `a` and `b`, each sibling may have one of `tables`, which `slots` index as they would a bank.
    `table_sizes` is then the tables' largest rank and each sibling's width. No gradient passes through them.
    With tables, `slots` may be [rows, stack]: a row then uses all the adapters that it lists, and there is no
    `order` and no gate. `strengths` is float32, has the shape of `slots`, and multiplies as a gate does.

    On a GPU, half-precision `weights` may be stored in two other ways. With `run_ends` each is a bank, as
    `grouped_linear` takes it, and the adapters are tables. With `codes` they are as `FourBits` says.
    """

    x: Tensor
    weights: Sequence[Tensor]
    biases: Sequence[Tensor | None]
    addends: Sequence[Tensor]
    a: Sequence[Tensor]
    b: Sequence[Tensor]
    scales: Sequence[float]
    gates: Sequence[Tensor | None]
    b_biases: Sequence[Tensor | None]
    slots: Tensor | None
    order: Tensor | None
    adapter_dtype: torch.dtype
    out_dtype: torch.dtype
    dropouts: Sequence[float] = ()
    tables: Sequence[Tensor] = ()
    table_sizes: Sequence[int] = ()
    table_wide: torch.dtype | None = None
    table_narrow: torch.dtype | None = None
    strengths: Tensor | None = None
    run_ends: Tensor | None = None
    codes: str = ""
    block_size: int = 0
    block_scales: Sequence[Tensor] = ()

    @classmethod
    def of(cls, **fields: Any) -> "Projection":
        """By keyword, with what is absent left out. `biases` tells the number of siblings, so it stays."""
        absent: dict[str, Any] = dict.fromkeys(("weights", "addends", "a", "b"), ())
        absent |= dict.fromkeys(("gates", "b_biases"), [None] * len(fields["scales"]))
        return cls(**{**absent, "slots": None, "order": None, **fields})

    def without_b_biases(self) -> "Projection":
        """What the Triton kernels are given."""
        return self._replace(b_biases=[None] * len(self.b_biases))

    def added_to(self, addends: Sequence[Tensor]) -> "Projection":
        """In place of its base."""
        no_base = {"weights": [], "biases": [None] * self.siblings, "run_ends": None, **FourBits()._asdict()}
        return self._replace(addends=addends, **no_base)

    @property
    def four_bits(self) -> FourBits:
        return FourBits(self.codes, self.block_size, self.block_scales)

    @property
    def siblings(self) -> int:
        return len(self.biases)

    @property
    def per_sibling(self) -> int:
        return len(self.scales) // len(self.biases)

    @property
    def stack(self) -> int:
        """How many adapters one token may use."""
        return self.per_sibling if self.slots is None else self.slots.shape[1:].numel()

    @property
    def banked(self) -> bool:
        return not self.tables and self.a[0].dim() == 3

    @property
    def slot_count(self) -> int:
        return (self.tables or self.a)[0].shape[0] if self.tables or self.banked else self.per_sibling

    @property
    def ranks(self) -> tuple[int, ...]:
        return (self.table_sizes[0],) if self.tables else tuple(a.shape[-2] for a in self.a)

    @property
    def stored_dtypes(self) -> tuple[torch.dtype, torch.dtype]:
        """Of A and of B. For tables, the two that their adapters may have."""
        if self.table_wide and self.table_narrow:
            return self.table_wide, self.table_narrow
        return self.a[0].dtype, self.b[0].dtype

    @property
    def widths(self) -> tuple[int, ...]:
        return tuple(self.table_sizes[1:] or (b.shape[-2] for b in self.b[:: self.per_sibling]))

    def entries(self, sibling: int) -> range:
        """Where one sibling's adapters lie in `a`, `b` and their companions."""
        return range(sibling * self.per_sibling, (sibling + 1) * self.per_sibling)

    def new_outputs(self, dtype: torch.dtype | None = None) -> list[Tensor]:
        return [self.x.new_empty((self.x.shape[0], n), dtype=dtype or self.out_dtype) for n in self.widths]


_SCHEMA_TYPES: dict[object, str] = {
    int: "int",
    str: "str",
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    Sequence[Tensor]: "Tensor[]",
    Sequence[Tensor | None]: "Tensor?[]",
    Sequence[float]: "float[]",
    Sequence[int]: "SymInt[]",
    torch.dtype: "ScalarType",
    torch.dtype | None: "ScalarType?",
}
# The fields, as the arguments in an op's schema.
ARGUMENTS = ", ".join(f"{_SCHEMA_TYPES[kind]} {name}" for name, kind in Projection.__annotations__.items())

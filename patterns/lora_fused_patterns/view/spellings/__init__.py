"""From the many ways to write an operation to its one canonical form."""

from . import basics, contractions, elementwise_indices, functions, indexing  # noqa: F401  (they register)
from .registry import is_known, read

__all__ = ["is_known", "read"]

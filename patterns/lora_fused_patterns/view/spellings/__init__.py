"""From the many ways to write an operation to its one canonical form."""

# They register their readers.
from . import basics, contractions, elementwise_indices, functions, indexing, stored_weights  # noqa: F401
from .registry import is_known, read

__all__ = ["is_known", "read"]

"""From the many ways to write an operation to its one canonical form."""

from . import basics, contractions, functions, indexing  # noqa: F401  (importing registers the readers)
from .registry import is_known, read

__all__ = ["is_known", "read"]

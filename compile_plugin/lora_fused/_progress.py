"""Saying, once in a process, that a long wait is a compile."""

import contextlib
import logging
import threading
from collections.abc import Iterator

_PATIENCE = 15.0  # seconds
_has_told = threading.Event()


def _tell() -> None:
    logging.getLogger("lora_fused").warning(
        "lora_fused: still compiling. A large model takes a few minutes, and later runs reuse torch's cache."
    )
    _has_told.set()


@contextlib.contextmanager
def told_if_slow() -> Iterator[None]:
    timer = threading.Timer(_PATIENCE, _tell)
    if not _has_told.is_set():
        timer.start()
    try:
        yield
    finally:
        timer.cancel()

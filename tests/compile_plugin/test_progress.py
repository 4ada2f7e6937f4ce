"""What a user is told while waiting."""

import logging
import threading

import torch

from lora_fused import _backend, _progress
from support import assert_close, randn


def test_a_long_compile_is_announced_once(monkeypatch):
    records = []
    monkeypatch.setattr(logging.getLogger("lora_fused"), "filters", [records.append])

    def compile_and_run(function):
        x = randn(3)
        compiled = torch.compile(function, backend="lora_fused", options={"lower": "aot_eager"})
        assert_close(compiled(x), function(x))
        return sum("still compiling" in record.getMessage() for record in records)

    monkeypatch.setattr(_progress, "_has_told", threading.Event())
    monkeypatch.setattr(_progress, "_PATIENCE", 3600)
    assert compile_and_run(lambda x: x.sin()) == 0

    lower = _backend.lower
    monkeypatch.setattr(_backend, "lower", lambda *args: _progress._has_told.wait(60) and lower(*args))
    monkeypatch.setattr(_progress, "_PATIENCE", 0)
    assert compile_and_run(lambda x: x.cos()) == 1
    assert compile_and_run(lambda x: x.tan()) == 1

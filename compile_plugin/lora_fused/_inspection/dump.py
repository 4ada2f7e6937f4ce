"""Reports that no code asks for: the folder in `LORA_FUSED_DUMP`, and torch's `TORCH_TRACE`."""

import atexit
import functools
import os
import threading
import warnings
from pathlib import Path

import torch

from .._compat import dynamo
from . import data, listing
from .report import Report


class Dump:
    """Written after every compile, since a server is rarely let run to its end."""

    def __init__(self, folder: str) -> None:
        self.report = Report()
        self.report._log.start(from_the_start=True)
        self._root = Path(folder).expanduser().absolute()
        self._folder: Path | None = None
        self._graphs_written = 0
        self._has_warned = False
        self._lock, self._process = threading.Lock(), os.getpid()

    def write(self) -> None:
        try:
            with self._lock:
                if os.getpid() == self._process:  # not a forked data loader
                    self._write(self._folder or self._new_folder())
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                warnings.warn(f"lora_fused: cannot write to LORA_FUSED_DUMP: {error}", stacklevel=2)

    def _new_folder(self) -> Path:
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        given = os.environ.get("RANK", "")
        rank = torch.distributed.get_rank() if distributed else int(given) if given.isdecimal() else 0
        folder = self._root / f"rank_{rank}"
        folder.mkdir(parents=True, exist_ok=True)
        for stage in ("before", "after"):
            for path in folder.glob(f"graph_*.{stage}.py"):  # of an earlier run, which may have had more
                path.unlink()
        self._folder = folder
        return folder

    def _write(self, folder: Path) -> None:
        for graph in self.report.graphs[self._graphs_written :]:
            for stage, lines in zip(("before", "after"), listing.of_graph(graph), strict=True):
                path = folder / f"graph_{self._graphs_written}.{stage}.py"
                path.write_text("\n".join(lines) + "\n", encoding="utf-8")
            self._graphs_written += 1
        for kind in ("txt", "json", "html"):
            self.report.save(folder / f"report.{kind}")


@functools.cache
def _dump_into(folder: str) -> Dump:
    dump = Dump(folder)
    atexit.register(dump.write)  # for what the calls since the last compile have shown
    return dump


def current() -> Dump | None:
    return _dump_into(folder) if (folder := os.environ.get("LORA_FUSED_DUMP")) else None


def to_torch_trace(report: Report) -> None:
    """For a report of one graph. torch itself logs that graph as it was before."""
    dynamo.log_artifact("lora_fused_summary", "string", str(report))
    dynamo.log_artifact("lora_fused_report", "json", data.render(report))
    after = listing.of_graph(report.graphs[0])[1]
    dynamo.log_artifact("lora_fused_graph_after", "string", "\n".join(after))

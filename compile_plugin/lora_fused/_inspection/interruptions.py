"""What Dynamo did that keeps a model from reaching the backend in one piece."""

import contextlib
import re
import threading
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from lora_fused_patterns.torch_internals import DynamoNews

from .._diagnosis import CURE

_ADVICE = {
    "graph break": "Nothing is fused across it. TORCH_LOGS=graph_breaks shows the whole stack.",
    "recompile": "Keep that value the same from call to call. TORCH_LOGS=recompiles shows more.",
    "not compiled": "Its own steps run eagerly and unfused. TORCH_LOGS=graph_breaks,recompiles shows more.",
}
_ABOUT_A_MIX = re.compile(r"adapter_names|_forward_pre_hooks")
_GUARD = re.compile(r"^(- )?!?\d+/\d+(_\d+)?: |\s+# .*$")


@dataclass(frozen=True)
class Interruption:
    kind: str  # "graph break", "recompile" or "not compiled"
    reason: str
    source_line: str
    advice: str
    count: int


def _short(reason: str) -> str:
    """Dynamo's messages run to a page. Their second line, if it has this title, says the most."""
    explained = re.search(r"^\s*Explanation: (.+)", reason, re.MULTILINE)
    line = explained[1] if explained else reason.strip().partition("\n")[0]
    if line.startswith("generic_jump"):
        return "a branch depends on a tensor's value"
    return re.sub(r"\._(modules|parameters)\['([^']*)'\]", r".\2", _GUARD.sub("", line)).strip()


class InterruptionLog:
    """Dynamo's lists are shared by all backends, and short, so each compile of ours reads them."""

    def __init__(self) -> None:
        self._news: DynamoNews | None = None
        self._counts: Counter[tuple[str, str, str]] = Counter()
        self._lock = threading.Lock()

    def start(self, from_the_start: bool = False) -> None:
        self._news = DynamoNews(from_the_start)

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        self.start()
        try:
            yield
        finally:
            self.catch_up()
            self._news = None

    def catch_up(self) -> None:
        with self._lock:
            for kind, reason, line in self._news.read() if self._news else ():
                self._counts[kind, _short(reason), line] += 1

    def entries(self) -> list[Interruption]:
        self.catch_up()
        return [
            Interruption(kind, reason, line, CURE if _ABOUT_A_MIX.search(reason) else _ADVICE[kind], count)
            for (kind, reason, line), count in self._counts.items()
        ]

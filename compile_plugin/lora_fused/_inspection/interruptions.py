"""What Dynamo did that keeps a model from reaching the backend in one piece."""

import contextlib
import re
import threading
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from .._compat.dynamo import DynamoNews
from .._diagnosis import CURE

_ADVICE = {
    "graph break": "Move that step out of the compiled code. TORCH_LOGS=graph_breaks shows the whole stack.",
    "not compiled": "This function's own steps run eagerly. TORCH_LOGS=graph_breaks shows the step to move.",
    "recompile": "Keep that the same from call to call. TORCH_LOGS=recompiles shows more.",
    "recompile limit": "Other calls now run eagerly. Keep that the same, or raise Dynamo's recompile_limit.",
}
_NEW_MIX = "adapter_names changed"
_GUARD = re.compile(r"^(- )?!?\d+/\d+(_\d+)?: |\s+# .*$")
_MODULE = re.compile(r"\.(?:__dict__\['_modules'\]|_modules|_parameters)\['([^']*)'\]")


@dataclass(frozen=True)
class Interruption:
    kind: str  # a key of _ADVICE
    reason: str
    source_line: str
    advice: str
    count: int


def _short(kind: str, reason: str) -> str:
    """Dynamo's messages run to a page. Their second line, if it has this title, says the most."""
    explained = re.search(r"^\s*Explanation: (.+)", reason, re.MULTILINE)
    line = explained[1] if explained else reason.strip().partition("\n")[0]
    if line.startswith("generic_jump"):
        return "a branch depends on a tensor's value"
    if not kind.startswith("recompile"):
        return line
    if "adapter_names" in line:
        return _NEW_MIX
    guard = _MODULE.sub(r".\1", _GUARD.sub("", line))
    guard = re.sub(r"___check_type_id\((.*), \d+\), type=<class '(?:.*\.)?(\w+)'>", r"type(\1) is \2", guard)
    return f"this check failed: {guard}"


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
                self._counts[kind, _short(kind, reason), line] += 1

    def entries(self) -> list[Interruption]:
        self.catch_up()
        return [
            Interruption(kind, reason, line, CURE if reason == _NEW_MIX else _ADVICE[kind], count)
            for (kind, reason, line), count in self._counts.items()
        ]

"""A stock PEFT model must be compiled again for each mix of adapters: seeing to that, and saying it once."""

import contextlib
import contextvars
import sys
import warnings
from collections.abc import Hashable

from lora_fused_patterns.driver import Outcome

from ._compat import dynamo
from ._context import set_to

_expected = contextvars.ContextVar("expected", default=False)


def expected() -> contextlib.AbstractContextManager[None]:
    """Inside a prepared model the advice would be wrong, and the report has the reason."""
    return set_to(_expected, True)


def is_expected() -> bool:
    return _expected.get()


def guard_on_mixes() -> None:
    """PEFT hands a layer its mix by a hook. A graph traced without one would give all rows one adapter."""
    if "peft" in sys.modules and not _expected.get():
        dynamo.guard_on_later_pre_hooks(lambda module: hasattr(type(module), "adapter_layer_names"))


class MixWatch:
    def __init__(self) -> None:
        self._mixes: dict[int | None, set[Hashable]] = {}
        self._has_warned = False

    def see(self, outcome: Outcome) -> None:
        if self._has_warned or _expected.get() or not outcome.fixed_routing:
            return
        if self._mixes.setdefault(dynamo.traced_frame(), outcome.fixed_routing) != outcome.fixed_routing:
            self._has_warned = True
            warnings.warn(
                "lora_fused: PEFT bakes adapter_names into the graph, so each new mix compiles again, until "
                "Dynamo gives up and runs eagerly. In place of torch.compile(model), write "
                "`model = lora_fused.compile(model)`.",
                stacklevel=2,
            )

"""Saying, once, what has fallen off the fast path."""

import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence

from lora_fused_patterns.rewrite.rule import Declined

from ..._inspection.report import Report
from ..kinds.kind import Reason
from .layers import LayerState

_ADVICE = "Remove that cause, or take the cost: the result is right, but slower."


class Notices:
    def __init__(self) -> None:
        self._told: set[object] = set()

    def of_the_call(self, what: str) -> None:
        if what not in self._told:
            self._told.add(what)
            warnings.warn(f"lora_fused: {what}. The result is right, but slower.", stacklevel=2)

    def of_layers(self, unrouted: Mapping[LayerState, Reason], is_mixed: bool, strict: bool) -> None:
        paths = defaultdict(list)
        for state, reason in unrouted.items():
            if (is_mixed or not reason.only_in_mixes) and (strict or (state.path, reason) not in self._told):
                self._told.add((state.path, reason))
                paths[reason.text].append(state.path)
        for cause, (first, *others) in paths.items():
            more = f" So it is for {len(others)} more." if others else ""
            message = f"lora_fused: {first} keeps PEFT's own code, since {cause}.{more}"
            if strict:
                raise RuntimeError(f"{message} Remove that cause, or turn the option 'strict' off.")
            warnings.warn(f"{message} {_ADVICE}", stacklevel=2)


def add_to_reports(reports: Sequence[Report], unrouted: Mapping[LayerState, Reason]) -> None:
    for report in reports:
        kept = (
            Declined(
                state.kind.family,
                f"it keeps PEFT's own routing, since {reason.text}",
                state.path,
                "",
                _ADVICE,
            )
            for state, reason in unrouted.items()
        )
        report.declined += [entry for entry in kept if entry not in report.declined]

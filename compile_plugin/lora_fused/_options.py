"""The backend's `mode` and `options`, checked."""

import difflib
import typing
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from lora_fused_patterns.driver import FAMILIES

from ._compat import inductor

LOWERINGS = ("inductor", "openxla", "aot_eager")
CUDA_GRAPHS = "triton.cudagraphs"
_OWN_KEYS = ("lower", "mode", "disable", "strict", "verify")


@dataclass(frozen=True)
class Options:
    lower: str | None
    disable: frozenset[str]
    strict: bool
    verify: bool
    inductor: dict[str, Any]

    @property
    def pays_for_launches(self) -> bool:
        """The host starts each of Inductor's kernels anew on each call."""
        is_replayed = self.inductor.get(CUDA_GRAPHS, inductor.inductor_setting(CUDA_GRAPHS))
        return self.lower in (None, "inductor") and not is_replayed


def parse_options(mode: str | None, options: Mapping[str, Any] | None) -> Options:
    given = dict(options or {})
    mode = given.pop("mode", mode) or "default"
    lower, disable, strict = given.pop("lower", None), given.pop("disable", ()), given.pop("strict", False)

    modes = inductor.inductor_modes()
    _check_choice("mode", mode, modes)
    if lower is not None:
        _check_choice("option 'lower'", lower, LOWERINGS)
    if not isinstance(disable, list | tuple | set | frozenset):
        raise TypeError(f"lora_fused: option 'disable': expected a list such as ['lora'], got {disable!r}")
    for family in disable:
        _check_choice("option 'disable'", family, FAMILIES)
    _check_type("strict", strict, bool)
    _check_type("verify", verify := given.pop("verify", False), bool)
    return Options(lower, frozenset(disable), strict, verify, {**modes[mode], **_inductor_options(given)})


def _inductor_options(given: Mapping[str, Any]) -> dict[str, Any]:
    types = inductor.inductor_option_types() if given else {}
    options = {}
    for key, value in given.items():
        name = str(key).replace("-", "_")
        if name not in types:
            nearest = difflib.get_close_matches(name, [*_OWN_KEYS, *types], n=1, cutoff=0)[0]
            raise ValueError(f"lora_fused: unknown option {key!r}; the nearest valid one is {nearest!r}")
        if typing.get_origin(types[name]) is None:
            _check_type(key, value, types[name])
        options[name] = value
    return options


def _check_choice(what: str, value: object, choices: Iterable[str]) -> None:
    if value not in list(choices):
        raise ValueError(
            f"lora_fused: {what}: expected one of {', '.join(map(repr, choices))}, got {value!r}"
        )


def _check_type(key: str, value: object, expected: type) -> None:
    if not isinstance(value, expected):
        raise TypeError(f"lora_fused: option {key!r}: expected a {expected.__name__}, got {value!r}")

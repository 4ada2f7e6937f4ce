"""transformers' continuous batching, which packs all requests into one row on a thread of its own.

It runs PEFT's own code with the active adapters. It would drop a request's adapter, so that is refused.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from ..._compat.transformers import is_continuous_batch
from ..subclassing import state_of

Method = Callable[..., Any]


def _refuse_names(kwargs: Mapping[str, object]) -> None:
    for key in ("adapter_names", "adapter_name"):
        if kwargs.get(key) is not None:
            raise ValueError(
                f"{key}: continuous batching cannot give a request its own adapter; use set_adapter() for "
                "all requests, or generate() without a paged cache"
            )


def takes(kwargs: Mapping[str, object]) -> bool:
    """Whether a `generate` or a `forward` is one of its own. It must then not hold the model's lock."""
    is_own = kwargs.get("cache_implementation") == "paged" or is_continuous_batch(kwargs)
    if is_own:
        _refuse_names(kwargs)
    return is_own


def _refusing(plain: Method, _: str = "") -> Method:
    def method(*args: object, **kwargs: object) -> object:
        _refuse_names(kwargs)
        return plain(*args, **kwargs)

    return method


def _starting(plain: Method, _: str) -> Method:
    def method(self: nn.Module, *args: object, **kwargs: object) -> object:
        state_of(self).notices.of_the_call("continuous batching runs PEFT's own code")
        manager = plain(self, *args, **kwargs)
        for name in ("add_request", "add_requests"):
            own = functools.partial(getattr(type(manager), name), manager)
            setattr(manager, name, _refusing(own))
        return manager

    return method


METHODS = {"generate_batch": _refusing, "init_continuous_batching": _starting}

"""transformers' `Trainer`, and TRL's."""

import contextlib
import functools
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from ..._compat import frames
from ..call.dispatcher import Call, Dispatcher

_DATASETS = {"evaluate": "eval_dataset", "predict": "test_dataset"}  # a method, and its argument


def _running_trainer() -> tuple[Any, object]:
    """With the dataset that it runs on. A trainer tells its model nothing of itself."""
    kind, trainer = getattr(sys.modules.get("transformers.trainer"), "Trainer", None), None
    for frame in frames.callers() if kind else ():
        method = frame.f_code.co_name
        if trainer is None and method in ("compute_loss", "prediction_step"):
            trainer = owner if isinstance(owner := frame.f_locals.get("self"), kind) else None  # type: ignore[arg-type]
        elif trainer is not None and method in _DATASETS:
            given = frame.f_locals.get(_DATASETS[method])
            return trainer, trainer.eval_dataset if given is None or isinstance(given, str) else given
    return trainer, trainer and trainer.train_dataset


def _columns(dataset: object) -> Iterator[str]:
    if isinstance(dataset, dict):  # of several
        yield from (name for each in dataset.values() for name in _columns(each))
    elif isinstance(dataset, list):
        yield from (name for row in dataset[:1] if isinstance(row, dict) for name in row)
    else:
        yield from getattr(dataset, "column_names", None) or ()


def refuse_dropped_names(dispatcher: Dispatcher) -> None:
    """For a call without `adapter_names`. Every active adapter would else train on every row."""
    trainer, dataset = _running_trainer()
    if trainer is None:
        return
    is_stock = getattr(trainer.data_collator, "__module__", "").startswith(("transformers.", "trl."))
    if (is_stock or trainer.args.remove_unused_columns) and "adapter_names" in _columns(dataset):
        raise ValueError(
            f"adapter_names: the dataset has this column, but {type(trainer).__name__} drops it. Set "
            "remove_unused_columns=False, and give a data_collator that puts the names into each batch."
        )
    if getattr(trainer.args, "packing", False) and len(dispatcher.inventory.adapters) > 1:
        warnings.warn(
            "lora_fused: every active adapter runs on every sequence, since packing=True drops any column "
            "adapter_names. To give each its own, pack in a data_collator that passes the names on.",
            stacklevel=2,
        )


def without_piling_hooks(plain: Callable[..., object], _: str) -> Callable[..., object]:
    """GRPO turns checkpointing on again after each `generate`, and each further hook would compile again."""

    def method(self: Any) -> object:
        self.disable_input_require_grads()
        return plain(self)

    return method


@contextlib.contextmanager
def around_a_replaced_forward(dispatcher: Dispatcher, call: Call) -> Iterator[None]:
    """TRL gives the core a forward that skips ours and calls the backbone, so that is what we compile."""
    backbone = getattr(dispatcher.core, "base_model", dispatcher.core)

    run = functools.partial(dispatcher.forward, call, backbone, call.tracer)
    with contextlib.ExitStack() as stack:
        if call.mix is not None:  # for the layers that it calls beside the backbone
            stack.enter_context(dispatcher.routed(call))
        stack.enter_context(dispatcher.diverting(call, backbone, run))
        yield

"""transformers' `Trainer`, and TRL's."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..._compat import frames
from ..call.dispatcher import Call, Dispatcher


def _running_trainer() -> Any:
    """A trainer tells its model nothing of itself."""
    kind, frame = getattr(sys.modules.get("transformers.trainer"), "Trainer", None), inspect.currentframe()
    while kind is not None and frame is not None:
        is_a_step = frame.f_code.co_name in ("compute_loss", "prediction_step")
        if is_a_step and isinstance(owner := frame.f_locals.get("self"), kind):
            return owner
        frame = frame.f_back
    return None


def _columns(dataset: object) -> Iterator[str]:
    if isinstance(dataset, dict):  # of several
        yield from (name for each in dataset.values() for name in _columns(each))
    elif isinstance(dataset, list):
        yield from (name for row in dataset[:1] if isinstance(row, dict) for name in row)
    else:
        yield from getattr(dataset, "column_names", None) or ()


def refuse_dropped_names(is_training: bool) -> None:
    """For a call without `adapter_names`. Every active adapter would else train on every row."""
    trainer = _running_trainer()
    if trainer is None:
        return
    is_stock = getattr(trainer.data_collator, "__module__", "").startswith(("transformers.", "trl."))
    dataset = trainer.train_dataset if is_training else trainer.eval_dataset
    if (is_stock or trainer.args.remove_unused_columns) and "adapter_names" in _columns(dataset):
        raise ValueError(
            f"adapter_names: the dataset has this column, but {type(trainer).__name__} drops it. Set "
            "remove_unused_columns=False, and give a data_collator that puts the names into each batch."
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

    @frames.never_a_graph
    def forward(*args: object, **kwargs: object) -> object:
        if torch.compiler.is_dynamo_compiling() or call.is_inside:
            return type(backbone).forward(backbone, *args, **kwargs)
        return dispatcher.forward(call, backbone, call.tracer, args, kwargs)

    with contextlib.ExitStack() as stack:
        if call.mix is not None:  # for the layers that it calls beside the backbone
            stack.enter_context(dispatcher.routed(call))
        if backbone is not dispatcher.core and "forward" not in vars(backbone):
            vars(backbone)["forward"] = forward
            stack.callback(vars(backbone).pop, "forward")
        yield

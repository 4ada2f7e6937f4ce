"""Where transformers' `pipeline` has got to. It tells its model nothing, so we read its frames."""

import sys
from collections.abc import Sized
from typing import NamedTuple

from torch import nn

from . import dynamo, frames, private, require

_ITERATORS = "transformers.pipelines.pt_utils"


class Batch(NamedTuple):
    names: object = None  # the `adapter_names` that the pipeline was given, if it keeps them from the model
    first: int = 0  # among all inputs
    size: int = 1  # of a full batch
    inputs: int | None = 1  # None for a generator
    is_in_chunks: bool = False  # a row is a piece of an input, or an input paired with a label


def running_batch(model: nn.Module) -> Batch | None:
    """Of the pipeline that holds this model, if that is what calls it."""
    if (base := sys.modules.get("transformers.pipelines.base")) is None:
        return None
    callers, forward = frames.callers(), base.Pipeline.forward.__code__
    pipeline = next((frame.f_locals["self"] for frame in callers if frame.f_code is forward), None)
    if pipeline is None or dynamo.wrapped_module(pipeline.model) is not model:
        return None
    batch = Batch(is_in_chunks=isinstance(pipeline, base.ChunkPipeline))
    next_item = private(f"{_ITERATORS}:PipelineIterator").__next__.__code__
    for frame in callers:  # those beyond `forward`
        if frame.f_code is next_item and not batch.is_in_chunks:
            batch = _place_of(frame.f_locals["self"]) or batch
        elif frame.f_code is base.Pipeline.__call__.__code__:
            return batch._replace(names=frame.f_locals["kwargs"].get("adapter_names", batch.names))
    return batch


def _place_of(iterator: object) -> Batch | None:
    """None for an iterator that does not feed the model."""
    require(iterator, "transformers", "loader", "iterator")
    loader, position = (vars(iterator)[name] for name in ("loader", "iterator"))
    if not hasattr(loader, "batch_size"):
        return None
    require(position, "torch", "_num_yielded")
    require(loader.dataset, "transformers", "params")
    inputs = getattr(loader.dataset, "dataset", None)
    return Batch(
        loader.dataset.params.get("adapter_names"),
        (position._num_yielded - 1) * loader.batch_size,
        loader.batch_size,
        len(inputs) if isinstance(inputs, Sized) else None,
    )

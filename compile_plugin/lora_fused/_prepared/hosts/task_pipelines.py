"""transformers' `pipeline`, which hands the whole of `adapter_names` to each batch, or to its tokenizer."""

from collections.abc import Sequence

from torch import nn

from ..._compat.task_pipelines import running_batch
from ..call.dispatcher import Kwargs
from ..call.mix import batch_size, read_mix


def give_the_batch_its_names(model: nn.Module, args: Sequence[object], kwargs: Kwargs) -> None:
    batch = running_batch(model)
    if batch is None or (names := kwargs.get("adapter_names", batch.names)) is None:
        return
    read_mix(names, None)
    mix = list(names)
    if batch.is_in_chunks:
        if any(row != mix[0] for row in mix):
            raise ValueError(
                "adapter_names: this pipeline cuts its inputs into pieces, so they must all have one adapter"
            )
        mix = mix[:1] * (batch_size(args, kwargs) or 1)
    elif len(mix) > batch.size:
        if batch.inputs not in (None, len(mix)):
            raise ValueError(
                f"adapter_names: expected an item for each of the pipeline's {batch.inputs} inputs, "
                f"got {len(mix)}"
            )
        mix = mix[batch.first : batch.first + batch.size]
    kwargs["adapter_names"] = mix

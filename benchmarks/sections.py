"""The sections: their jobs, and what they need."""

import importlib.util
from collections.abc import Callable

from . import (
    changes,
    diffusion,
    diffusion_loading,
    embedding,
    experts_layer,
    generate,
    generate_batch,
    layer,
    merge,
    model,
    never_slower,
    rewriting,
    shapes,
    train,
    train_layer,
    xla,
)
from .results import Inductors
from .workers import Job

SECTIONS: dict[str, Callable[[Inductors], list[Job]]] = {
    "decode": lambda inductors: model.jobs(model.DECODE, inductors),
    "mix": lambda inductors: model.jobs(model.MIX, inductors),
    "prefill": lambda inductors: model.jobs(model.PREFILL, inductors),
    "layer": lambda inductors: layer.jobs(layer.WORKLOADS, inductors),
    "sweep": lambda inductors: layer.jobs(layer.SWEEP, inductors),
    "rivals": lambda _: layer.jobs(layer.RIVALS, Inductors(False, False)),
    "shapes": lambda inductors: shapes.jobs(shapes.WIDTHS, inductors),
    "ranks": lambda inductors: shapes.jobs(shapes.RANKS, inductors),
    "never-slower": lambda inductors: shapes.jobs(never_slower.GPU, inductors, never_slower.TOKENS),
    "prepared": lambda inductors: model.jobs(model.PREPARED, inductors),
    "generate": lambda _: generate.jobs(generate.GPU),
    "generate-batch": lambda _: generate_batch.jobs(*generate_batch.GPU),
    "whole": lambda inductors: model.jobs(model.WHOLE, inductors),
    "embedding": embedding.jobs,
    "embedding-backward": embedding.backward_jobs,
    "tokens": lambda inductors: model.jobs(model.TOKENS, inductors),
    "merge": merge.jobs,
    "train": lambda inductors: train.jobs(train.USUAL, inductors),
    "train-ranks": lambda inductors: train.jobs(train.RANKS, inductors),
    "train-layer": train_layer.jobs,
    "prefill-ranks": lambda inductors: model.jobs(model.PREFILL_RANKS, inductors.untuned()),
    "packed": lambda inductors: model.jobs(model.PACKED, inductors.untuned()),
    "train-packed": lambda inductors: train.jobs(train.PACKED, inductors),
    "experts": lambda inductors: model.jobs(model.EXPERTS, inductors.untuned()),
    "train-experts": lambda inductors: train.jobs(train.EXPERTS, inductors),
    "experts-layer": lambda _: experts_layer.jobs(),
    "nf4": lambda inductors: model.jobs(model.FOUR_BITS, inductors.untuned()),
    "int8": lambda inductors: model.jobs(model.EIGHT_BITS, inductors.untuned()),
    "train-nf4": lambda inductors: train.jobs(train.FOUR_BITS, inductors),
    "flux": lambda inductors: diffusion.jobs(diffusion.STOCK, inductors),
    "flux-prepared": lambda inductors: diffusion.jobs(diffusion.PREPARED, inductors),
    "flux-load": lambda _: diffusion_loading.jobs(),
    "dora": lambda inductors: model.jobs(model.DORA, inductors),
    "cpu": lambda inductors: model.jobs(model.CPU, inductors.untuned()),
    "cpu-prepared": lambda inductors: model.jobs(model.PREPARED_CPU, inductors.untuned()),
    "cpu-generate": lambda _: generate.jobs(generate.CPU),
    "cpu-generate-batch": lambda _: generate_batch.jobs(*generate_batch.CPU),
    "cpu-never-slower": lambda inductors: shapes.jobs(never_slower.CPU, inductors, never_slower.CPU_TOKENS),
    "pass": lambda _: rewriting.jobs(),
    "changes": lambda _: changes.jobs(),
    "xla": lambda _: xla.jobs(),
}
ON_CPU = {"cpu", "cpu-prepared", "cpu-generate", "cpu-generate-batch", "cpu-never-slower", "pass", "changes"}
ON_GPU = SECTIONS.keys() - ON_CPU - {"xla"}
BESIDE_INDUCTOR = {"shapes", "ranks", "never-slower", "cpu-never-slower"}
PEERS = {
    "vllm": {"layer", "sweep", "rivals", "merge", "experts-layer"},
    "sglang": {"layer", "sweep", "rivals"},
    "axolotl": {"train-layer"},
    "flashinfer": {"merge"},
    "flag_gems": {"embedding", "embedding-backward"},
}


def imports_of(sections: set[str]) -> list[str]:
    """The slow ones that each worker would otherwise make for itself."""
    names = ["torch._inductor.compile_fx", "transformers.models.llama.modeling_llama"]
    if any(name.startswith("flux") for name in sections) and importlib.util.find_spec("diffusers"):
        names.append("diffusers.models.transformers.transformer_flux")
    return names

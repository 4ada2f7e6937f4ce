"""Loading a LoRA into a Flux pipeline and the next denoising step, beside stock diffusers in eager."""

import functools
import itertools
import re
from typing import Any

import torch
from torch import Tensor, nn

import lora_fused
from lora_fused._cli.stand_ins import sharing_weights
from lora_fused._cli.timing import relative_error

from .diffusion import GAIN, TARGETS, random_flux, random_inputs
from .results import EAGER, OURS
from .timing import wall_ms
from .workers import Job, Variant

RANK, MAX_ADAPTERS, MAX_RANK = 32, 8, 128


def _random_file(model: nn.Module, rank: int) -> dict[str, Tensor]:
    """In the host's memory, as if it had just been read."""
    file = {}
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear) and re.fullmatch(TARGETS, name):
            for key, shape in (("A", (rank, layer.in_features)), ("B", (layer.out_features, rank))):
                weight = torch.randn(shape) * (3 * shape[1]) ** -0.5 * (GAIN if key == "B" else 1)
                file[f"transformer.{name}.lora_{key}.weight"] = weight.bfloat16()
    return file


class _Studio:
    """A pipeline that holds one LoRA, and tries others in its place."""

    def __init__(self, model: nn.Module, files: list[dict[str, Tensor]], inputs: dict[str, Tensor]) -> None:
        from diffusers import FlowMatchEulerDiscreteScheduler, FluxPipeline, logging

        logging.set_verbosity_error()  # each load would say that the file has nothing for a text encoder
        self.pipe: Any = FluxPipeline(FlowMatchEulerDiscreteScheduler(), *[None] * 5, model)
        self._files, self._inputs, self._numbers = files, inputs, itertools.count()
        self._names: list[str] = []

    def load(self) -> None:
        number = next(self._numbers)
        self._names.append(name := f"style{number}")
        self.pipe.load_lora_weights(dict(self._files[number % len(self._files)]), adapter_name=name)
        self.pipe.set_adapters(name)

    def step(self) -> Tensor:
        return self.pipe.transformer(**self._inputs).sample

    def drop_the_older(self) -> None:
        self.pipe.delete_adapters(self._names.pop(0))
        self.step()  # so that the next load does not pay for this change

    def sample(self, device: str) -> dict[str, float]:
        ms = wall_ms(lambda: (self.load(), self.step()), 1, device, warm=False)
        self.drop_the_older()
        return {"ms": ms}


def _prepare(rank: int, device: str = "cuda") -> list[Variant]:
    model = random_flux(device)
    files, inputs = [_random_file(model, rank) for _ in range(2)], random_inputs(model.config, device)
    ours, stock = (_Studio(each, files, inputs) for each in (sharing_weights(model), model))
    lora_fused.compile(ours.pipe, max_adapters=MAX_ADAPTERS, max_rank=MAX_RANK)
    workload, before = f"Flux, prepared, loading a LoRA of rank {rank} and the next step", stock.step()
    for turn in range(3):
        ours.load()
        stock.load()
        want = stock.step()
        error = relative_error(ours.step(), want)
        # Against what the load changes, or keeping the last LoRA could pass.
        if not error < relative_error(before, want) / 4:
            raise AssertionError(f"{workload}: {OURS} is wrong, by {error}")
        before = want
        for studio in (ours, stock) if turn else ():
            studio.drop_the_older()
    return [
        Variant(workload, EAGER, functools.partial(stock.sample, device)),
        Variant(workload, OURS, functools.partial(ours.sample, device), {"error": error}),
    ]


def jobs() -> list[Job]:
    return [functools.partial(_prepare, RANK)]

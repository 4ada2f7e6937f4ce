"""`lora-fused bench`: one forward pass of a user's model, in four forms."""

import argparse
import functools
from typing import Any

import torch

from .._api import compile
from .._inspection import summary
from .._inspection.names import printable
from .._inspection.report import capture
from .console import CommandError, failing_as, show_table, working_on
from .loading import load
from .stand_ins import sharing_weights
from .timing import milliseconds, relative_error

_BASE, _EAGER, _OURS = "base, Inductor", "PEFT, eager", "lora_fused"
_WARM_UP = 3  # CUDA graphs are recorded on the third call


def _step(model: Any, inputs: dict[str, Any]) -> torch.Tensor:
    result: torch.Tensor = model(**inputs)[0]
    return result


@torch.no_grad()
def run(arguments: argparse.Namespace) -> None:
    subject = load(arguments)
    model, inputs = subject.model, subject.inputs | subject.routing
    mode = "reduce-overhead" if model.device.type == "cuda" else None
    with failing_as("the model cannot be compiled"):
        forms = {
            _EAGER: (model, inputs),
            _BASE: (torch.compile(sharing_weights(model).unload(), mode=mode), subject.inputs),
            "PEFT, Inductor": (torch.compile(model, mode=mode), inputs),
            _OURS: (compile(sharing_weights(model), mode=mode), inputs),  # last, for its report
        }
    steps = {name: functools.partial(_step, *form) for name, form in forms.items()}
    results = {}
    for name, step in steps.items():
        with working_on(f"Warming up {name}"), failing_as(f"{name} failed"), capture() as report:
            for _ in range(_WARM_UP):
                results[name] = step().clone()
    with working_on("Timing"):
        times = dict(zip(steps, milliseconds(list(steps.values())), strict=True))

    errors = {name: relative_error(own, results[_EAGER]) for name, own in results.items() if name != _BASE}
    card = f" ({torch.cuda.get_device_name()}), with CUDA graphs" if mode else ""
    print(f"{printable(subject.description)}{card}; torch {torch.__version__}\n")
    show_table(
        ("", "ms a step", "x base", "error against eager"),
        (
            (name, f"{ms:.2f}", f"{ms / times[_BASE]:.2f}", f"{errors[name]:.1e}" if name in errors else "")
            for name, ms in times.items()
        ),
        has_figures=True,
    )
    print(f"\nlora_fused: {summary.headline(report)}. `lora-fused explain` says where.")
    if not errors[_OURS] <= max(
        4 * errors["PEFT, Inductor"], 16 * torch.finfo(results[_OURS].dtype).eps, 1e-3
    ):
        raise CommandError("our result is too far from eager's; `lora-fused explain` finds the place")

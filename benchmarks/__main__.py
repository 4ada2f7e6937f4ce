"""Time lora-fused beside the base model, Inductor and other libraries' kernels."""

import argparse
import importlib.util
import os
import platform
import sys
from importlib import metadata
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import Progress

from . import (
    changes,
    diffusion,
    embedding,
    generate,
    layer,
    merge,
    model,
    peers,
    results,
    rewriting,
    shapes,
    train,
    xla,
)
from .workers import measure

SECTIONS = {
    "decode": lambda tuned: model.jobs(model.DECODE, tuned),
    "mix": lambda tuned: model.jobs(model.MIX, tuned),
    "prefill": lambda tuned: model.jobs(model.PREFILL, tuned),
    "layer": lambda tuned: layer.jobs(layer.WORKLOADS, tuned),
    "sweep": lambda tuned: layer.jobs(layer.SWEEP, tuned),
    "shapes": lambda tuned: shapes.jobs(shapes.WIDTHS),
    "ranks": lambda tuned: shapes.jobs(shapes.RANKS),
    "prepared": lambda tuned: model.jobs(model.PREPARED, tuned),
    "generate": lambda tuned: generate.jobs(),
    "whole": lambda tuned: model.jobs(model.WHOLE, tuned),
    "embedding": embedding.jobs,
    "embedding-backward": embedding.backward_jobs,
    "tokens": lambda tuned: model.jobs(model.TOKENS, tuned),
    "merge": merge.jobs,
    "train": lambda tuned: train.jobs(train.USUAL),
    "train-ranks": lambda tuned: train.jobs(train.RANKS),
    "prefill-ranks": lambda tuned: model.jobs(model.PREFILL_RANKS, tuned=False),
    "experts": lambda tuned: model.jobs(model.EXPERTS, tuned=False),
    "train-experts": lambda tuned: train.jobs(train.EXPERTS),
    "flux": lambda tuned: diffusion.jobs(diffusion.STOCK),
    "flux-prepared": lambda tuned: diffusion.jobs(diffusion.PREPARED),
    "dora": lambda tuned: model.jobs(model.DORA, tuned),
    "cpu": lambda tuned: model.jobs(model.CPU, tuned=False),
    "cpu-prepared": lambda tuned: model.jobs(model.PREPARED_CPU, tuned=False),
    "pass": lambda tuned: rewriting.jobs(),
    "changes": lambda tuned: changes.jobs(),
    "xla": lambda tuned: xla.jobs(),
}
ON_CPU = {"cpu", "cpu-prepared", "pass", "changes"}
ON_GPU = SECTIONS.keys() - ON_CPU - {"xla"}
PEERS = {
    "vllm": {"layer", "sweep", "merge"},
    "flashinfer": {"merge"},
    "flag_gems": {"embedding", "embedding-backward"},
}


def _machine(sections: set[str]) -> dict[str, str]:
    if sections & ON_GPU:
        device, packages = torch.cuda.get_device_name(), ("triton", "peft", "transformers")
    elif "xla" in sections:
        kind = os.environ.get("PJRT_DEVICE", "default")
        device, packages = f"XLA's {kind} device, {os.cpu_count()} host cores", ("torch_xla", "jax")
    else:
        device, packages = f"{platform.machine()} CPU, one thread", ("peft", "transformers")
    return {"device": device} | {package: metadata.version(package) for package in ("torch", *packages)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "sections", nargs="*", help=f"any of {', '.join(SECTIONS)} (default: all for this machine)"
    )
    parser.add_argument(
        "--no-tuned", action="store_true", help="leave out tuned Inductor, which is slow to compile"
    )
    parser.add_argument(
        "--out", type=Path, default=Path("benchmark-results"), help="for the JSON file and chart"
    )
    parser.add_argument(
        "--at-once", action="store_true", help="warm all sections up together, if the GPU has the memory"
    )
    parser.add_argument(
        "--patience", type=float, default=3600, help="seconds to wait for a variant to compile"
    )
    parser.add_argument(
        "--profile",
        action="store_true",
        help="add the time of each GPU kernel in our variants to the JSON file",
    )
    arguments = parser.parse_args()
    has_gpu = torch.cuda.is_available()
    sections = arguments.sections or [name for name in SECTIONS if name in (ON_GPU if has_gpu else ON_CPU)]
    for section in sections:
        if section not in SECTIONS:
            parser.error(f"unknown section {section!r}: expected any of {', '.join(SECTIONS)}")
        if section in ON_GPU and not has_gpu:
            parser.error(f"section {section!r} needs a GPU")
        if section == "xla" and importlib.util.find_spec("torch_xla") is None:
            parser.error("section 'xla' needs torch_xla; `make bench-xla` installs it and runs the section")

    console, machine = (
        Console(width=None if sys.stdout.isatty() else 170, markup=False),
        _machine(set(sections)),
    )
    measurements, notes, failed = [], [], False
    for package, users in PEERS.items():
        if users & set(sections) and not peers.is_available(package):
            notes.append(
                f"{package} was not found in {peers.FOLDER} and is left out; `make peers` fetches it."
            )
    with Progress(console=console) as progress:
        for wave in [sections] if arguments.at_once else [[section] for section in sections]:
            jobs = [job for section in wave for job in SECTIONS[section](not arguments.no_tuned)]
            measured, errors = measure(jobs, progress, arguments.patience, arguments.profile)
            measurements += measured
            notes += errors
            failed |= bool(errors)
            results.save(arguments.out, machine, measurements, notes)
    console.print(
        results.table(measurements), ", ".join(f"{k}: {v}" for k, v in machine.items()), *notes, sep="\n"
    )
    console.print(f"Saved in {arguments.out}")
    sys.exit(failed)


if __name__ == "__main__":
    main()

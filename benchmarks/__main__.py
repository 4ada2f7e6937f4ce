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

from . import peers, processes, results
from .sections import BESIDE_INDUCTOR, ON_CPU, ON_GPU, PEERS, SECTIONS, imports_of
from .workers import Settings, measure


def _machine(sections: set[str], gpu: str | None) -> dict[str, str]:
    if gpu:
        device, packages = gpu, ("triton", "peft", "transformers")
    elif "xla" in sections:
        kind = os.environ.get("PJRT_DEVICE", "default")
        device, packages = f"XLA's {kind} device, {os.cpu_count()} host cores", ("torch_xla", "jax")
    else:
        device, packages = f"{platform.machine()} CPU, one thread", ("peft", "transformers")
    return {"device": device} | {package: metadata.version(package) for package in ("torch", *packages)}


def _arguments() -> tuple[argparse.Namespace, list[list[str]]]:
    """And the waves: the sections of one warm up together."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "sections",
        nargs="*",
        help=f"any of {', '.join(SECTIONS)} (default: all for this machine); "
        "those joined by +, as in prefill+packed, warm up together",
    )
    parser.add_argument(
        "--no-tuned", action="store_true", help="leave out tuned Inductor, which is slow to compile"
    )
    parser.add_argument("--no-inductor", action="store_true", help="leave out Inductor, tuned or not")
    parser.add_argument(
        "--share-caches",
        action="store_true",
        help="use torch's and Triton's usual caches, not empty ones; compile times are then not reported",
    )
    parser.add_argument("--no-chart", action="store_true", help="draw none; with many rows it takes long")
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
    waves = [wave.split("+") for wave in arguments.sections]
    waves = waves or [[name] for name in SECTIONS if name in (ON_GPU if has_gpu else ON_CPU)]
    sections = [section for wave in waves for section in wave]
    for section in sections:
        if section not in SECTIONS:
            parser.error(f"unknown section {section!r}: expected any of {', '.join(SECTIONS)}")
        if section in ON_GPU and not has_gpu:
            parser.error(f"section {section!r} needs a GPU")
        if section == "xla" and importlib.util.find_spec("torch_xla") is None:
            parser.error("section 'xla' needs torch_xla; `make bench-xla` installs it and runs the section")
    return arguments, [sections] if arguments.at_once else waves


def main() -> None:
    arguments, waves = _arguments()
    sections = {section for wave in waves for section in wave}
    start_method, gpu = processes.preload(imports_of(sections), bool(sections & ON_GPU))
    settings = Settings(start_method, arguments.patience, arguments.profile, arguments.share_caches)
    inductors = results.Inductors(
        not arguments.no_inductor, not (arguments.no_inductor or arguments.no_tuned)
    )
    console, machine = (
        Console(width=None if sys.stdout.isatty() else 190, markup=False),
        _machine(sections, gpu),
    )
    notes = [
        f"{package} was not found in {peers.FOLDER} and is left out; `make peers` fetches it."
        for package, users in PEERS.items()
        if users & sections and not peers.is_available(package)
    ]
    console.print(", ".join(f"{k}: {v}" for k, v in machine.items()), *notes, sep="\n")
    console.print(f"Workers start by {start_method}.")
    measurements: list[results.Measurement] = []
    failures = 0
    for wave in waves:
        jobs = [(section, job) for section in wave for job in SECTIONS[section](inductors)]
        # With no thread of its own and no hold on the output, since workers are forked from here.
        with Progress(
            console=console, auto_refresh=False, redirect_stdout=False, redirect_stderr=False, transient=True
        ) as progress:
            measured, errors = measure([job for _, job in jobs], progress, settings)
        measurements += [each for own in measured for each in own]
        notes += errors
        failures += len(errors)
        results.save(arguments.out, machine, measurements, notes)
        for section in wave:
            own = [
                each for (name, _), ms in zip(jobs, measured, strict=True) if name == section for each in ms
            ]
            console.print(section, results.table(own), sep="\n")
            for part in results.over_inductor(own) if section in BESIDE_INDUCTOR else ():
                console.print(part)
    if not arguments.no_chart:
        results.chart(arguments.out / "results.png", machine, measurements)
    console.print(f"Saved in {arguments.out}" + f", with {failures} errors among its notes" * bool(failures))
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()

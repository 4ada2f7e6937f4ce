"""`lora-fused explain`: the report for one batch of a user's model."""

import argparse
from pathlib import Path

import torch
from rich.console import Console

from .._api import prepare
from .._inspection import data, page
from .._inspection.explain import trace_into
from .._inspection.names import printable
from .._inspection.report import capture
from .console import CommandError, failing_as, working_on
from .loading import load


@torch.no_grad()
def run(arguments: argparse.Namespace) -> None:
    wanted = ((arguments.html, page.render), (arguments.json, data.render))
    outputs = [(Path(name), render) for name, render in wanted if name is not None]
    for path, _ in outputs:
        if path.is_dir() or not path.parent.is_dir():
            fault = "it is a folder" if path.is_dir() else "its folder does not exist"
            raise CommandError(f"cannot write {str(path)!r}: {fault}")
    subject, failure = load(arguments), None
    inputs, verify = subject.inputs | subject.routing, not arguments.no_verify
    with working_on("Tracing and verifying" if verify else "Tracing"), capture() as report:
        try:
            with failing_as("the model failed"):
                model = prepare(subject.model) if subject.routing else subject.model
                trace_into(report, model, (), inputs, verify)
        except CommandError as error:
            if all(check.passed for check in report.checks):
                raise
            failure = str(error.__cause__).removeprefix("lora_fused: ")  # the report shows where
    how = "lora_fused.compile(model)" if subject.routing else 'torch.compile(model, backend="lora_fused")'
    report._subject = f"{subject.description}, as under {how}"
    print(printable(report._subject))
    Console().print(report, soft_wrap=True)
    if outputs:
        print()
    for path, render in outputs:
        with failing_as(f"cannot write {str(path)!r}"):
            path.write_text(render(report), encoding="utf-8")
        print(f"Saved {printable(str(path))}")
    if failure:
        raise CommandError(failure)

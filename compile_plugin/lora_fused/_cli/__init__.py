"""The `lora-fused` command: its arguments. Each subcommand is the module of that name."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from .console import CommandError, one_line


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def _add_model_arguments(parser: argparse.ArgumentParser, tokens: int) -> None:
    add = parser.add_argument
    add(
        "model", metavar="MODEL", help="a text model, or an adapter of one: a folder or a Hugging Face Hub id"
    )
    add(
        "--adapter",
        metavar="PATH_OR_ID",
        action="append",
        default=[],
        help="a PEFT adapter; several share one batch (default: a random one of rank 16 on every linear)",
    )
    add("--rows", type=_positive, default=8, help="sequences in the batch (default: %(default)s)")
    add("--tokens", type=_positive, default=tokens, help="tokens in each sequence (default: %(default)s)")
    add(
        "--dtype", choices=("float32", "bfloat16", "float16"), help="default: bfloat16 on a GPU, else float32"
    )
    add(
        "--load-in-4bit", action="store_true", help="quantise the base to NF4 with bitsandbytes, as for QLoRA"
    )
    add("--trust-remote-code", action="store_true", help="run the Python code that comes with the model")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="lora-fused", description="Fused LoRA for torch.compile.")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, purpose: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=purpose, description=f"{purpose[0].upper()}{purpose[1:]}.")

    explain = command(
        "explain", "show what is fused in a model, what is not, and whether the result is right"
    )
    _add_model_arguments(explain, tokens=8)
    explain.add_argument("--html", metavar="FILE", help="save the report as a page, with drawings")
    explain.add_argument("--json", metavar="FILE", help="save the report as data")
    explain.add_argument(
        "--no-verify", action="store_true", help="do not compare each place with the original"
    )
    _add_model_arguments(command("bench", "time a model beside eager, Inductor and its base"), tokens=1)
    command("doctor", "show versions and devices, and try the kernels that would run")
    command("demo", "compile a PEFT model, and show its rewrites, error and timings").add_argument(
        "--model",
        metavar="NAME_OR_PATH",
        help="a causal language model on the Hugging Face Hub or in a folder (default: a small random Llama)",
    )
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    arguments = _parser().parse_args(argv)
    try:
        command = importlib.import_module(f"{__name__}.{arguments.command}")
    except ModuleNotFoundError as error:
        sys.exit(f"lora-fused: {arguments.command} needs {error.name}: install lora-fused's `peft` extra")
    try:
        command.run(arguments)
    except CommandError as error:
        sys.exit(f"lora-fused: {one_line(str(error))}")
    except KeyboardInterrupt:
        sys.exit(130)

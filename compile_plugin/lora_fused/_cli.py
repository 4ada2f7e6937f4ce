"""The `lora-fused` command."""

import argparse
import sys
from collections.abc import Sequence


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="lora-fused", description="Fused LoRA for torch.compile.")
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser("demo", help="compile a PEFT model, and show its rewrites, error and timings")
    demo.add_argument(
        "--model",
        metavar="NAME_OR_PATH",
        help="a causal language model on the Hugging Face Hub or in a folder (default: a small random Llama)",
    )
    arguments = parser.parse_args(argv)
    try:
        from . import _demo
    except ModuleNotFoundError as error:
        sys.exit(f"lora-fused: the demo needs {error.name}: install this package with its `peft` extra")
    try:
        model = _demo.load(arguments.model)
    except (OSError, ValueError) as error:
        sys.exit(f"lora-fused: cannot load --model {arguments.model!r}: {str(error).splitlines()[0]}")
    _demo.run(model)

"""The `onepass` command. Each subcommand's module has `add_arguments` and `run`, and imports PyTorch only in `run`."""

import argparse
import sys
from importlib import import_module

from onepass.checkpoint import sample
from onepass.errors import EngineError, OnepassError

COMMANDS = ("demo", "ask", "serve", "batch", "eval", "calibrate", "finetune", "quantize", "verify", "bench")


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="onepass", description="Run the Decision 3.0 models.")
    subcommands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in COMMANDS:
        command = import_module(f"onepass.cli.{name}")
        subparser = subcommands.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    arguments = parser.parse_args(argv)
    if getattr(arguments, "model", None) == sample.NAME:
        print(f"onepass: {sample.CAVEAT}", file=sys.stderr)
    try:
        return int(arguments.run(arguments))
    except (OnepassError, EngineError, OSError) as error:
        print(f"onepass: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130

"""The `autopar` command. Nothing here imports JAX, so that start-up is quick."""

import argparse
import sys
from collections.abc import Sequence

from autopar.cli import launch, train
from autopar.errors import AutoparError

# Each module has `add_arguments(parser)` and `run(args) -> int`.
_COMMANDS = {
    "train": (train, "train the model that a config describes"),
    "launch": (launch, "run a script in several processes"),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run one subcommand and return its exit status."""
    parser = argparse.ArgumentParser(
        prog="autopar", description="SPMD auto-parallel training for JAX."
    )
    commands = parser.add_subparsers(dest="subcommand", required=True, metavar="COMMAND")
    for name, (module, summary) in _COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=summary, description=summary))
    args = parser.parse_args(argv)
    try:
        return _COMMANDS[args.subcommand][0].run(args)
    except AutoparError as error:
        print(f"autopar: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("autopar: interrupted", file=sys.stderr)
        return 130

"""The `autopar` command."""

import argparse
import sys
from collections.abc import Sequence

from autopar.cli import launch, plan, train
from autopar.errors import AutoparError

# Each module has `add_arguments(parser)` and `run(args) -> int`.
_COMMANDS = {
    "train": (train, "train the model that a config describes"),
    "plan": (plan, "show the plan for a config, on any cluster, with no devices"),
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
    args, rest = parser.parse_known_args(argv)
    # argparse stops collecting overrides at the first option.
    if rest and (not hasattr(args, "overrides") or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:
        args.overrides = [*args.overrides, *rest]
    try:
        return _COMMANDS[args.subcommand][0].run(args)
    except AutoparError as error:
        print(f"autopar: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("autopar: interrupted", file=sys.stderr)
        return 130

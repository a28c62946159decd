"""`autopar plan`: the plan for a config, with no devices and no weights."""

import argparse
from collections.abc import Mapping
from typing import Any

from rich.filesize import decimal

from autopar.cli import train


def add_arguments(parser: argparse.ArgumentParser) -> None:
    train.add_arguments(parser)
    parser.add_argument("--cluster", metavar="NAME", help="such as v5e-256 or h100-64")
    parser.add_argument("--compile", action="store_true", help="check it with the TPU compiler")
    parser.add_argument("--html", metavar="FILE", help="also write the report as a page")
    parser.add_argument("--save", metavar="FILE", help="also write the plan as JSON")


def run(args: argparse.Namespace) -> int:
    from autopar.cli.config import load_config

    config = load_config(args.config, args.overrides)

    from autopar.cli.data import open_data
    from autopar.cli.devices import start_devices
    from autopar.cli.job import parallelize_arguments
    from autopar.plan.files import write_text
    from autopar.plan.page import plan_page
    from autopar.planner.cluster import Cluster
    from autopar.training.dry_run import dry_run

    cluster = Cluster.named(args.cluster) if args.cluster else None
    start_devices()
    with open_data(config.data) as data:
        result = dry_run(**parallelize_arguments(config, data), cluster=cluster)
    print(result.plan, flush=True)
    if args.html:
        write_text(args.html, plan_page(result.plan))
    if args.save:
        result.plan.save(args.save)
    if args.compile:
        found, estimate = compiled_bytes(result.compile()), result.plan.memory_bytes
        print(
            f"\nThe compiler accepts the plan. It needs {decimal(found)} per device, and the "
            f"estimate is {decimal(estimate)} ({estimate / found - 1:+.0%})."
        )
    return 0


def compiled_bytes(executables: Mapping[str, Any]) -> int:
    """The most that any of them holds on a device."""
    analyses = (compiled.memory_analysis() for compiled in executables.values())
    # The CPU backend's peak leaves out temporaries.
    return max(
        max(each.peak_memory_in_bytes, each.argument_size_in_bytes + each.temp_size_in_bytes)
        for each in analyses
    )

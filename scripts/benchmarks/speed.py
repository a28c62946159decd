"""autopar against hand-written JAX in the same layout: time, bytes sent and state held."""

import argparse
import dataclasses
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import autopar as ap
from benchmarks import measuring
from benchmarks.handwritten import HandwrittenTrainer
from benchmarks.hlo_traffic import traffic
from benchmarks.workloads import (
    DEVICES,
    LAYOUTS,
    OPTIMIZER,
    WORKLOADS,
    Layout,
    Workload,
    loss_fn,
    use_cpu_devices,
    weights_of,
)

STEP_TARGET, FIRST_STEP_TARGET, STATE_TARGET = 1.05, 1.5, 1.05
TRAFFIC_TARGETS = {("wide", "fsdp8"): 0.75, ("wide", "mp8"): 0.75}


@dataclasses.dataclass(frozen=True)
class Comparison:
    """Each pair is (hand-written, autopar)."""

    step_seconds: np.ndarray  # a pair per round
    first_step_seconds: tuple[float, float]
    bytes_sent: tuple[int, int]
    bytes_held: tuple[int, int]
    whole_state_bytes: int


def compare(workload: Workload, layout: Layout, seconds: float) -> Comparison:
    model, batch = workload.model(), workload.batch()
    weights = weights_of(model)

    def start(build: Callable[[], Any]) -> tuple[Any, float]:
        jax.clear_caches()
        began = time.perf_counter()
        trainer = build()
        trainer.step(batch)
        jax.block_until_ready(trainer.state)
        return trainer, time.perf_counter() - began

    options = layout.autopar_options(workload)
    sizes = dataclasses.asdict(layout)
    hand, hand_first = start(lambda: HandwrittenTrainer(weights, OPTIMIZER, batch, **sizes))
    auto, auto_first = start(lambda: ap.parallelize(model, OPTIMIZER, loss_fn, batch, **options))
    steps = [lambda: hand.step(batch), lambda: auto.step(batch).loss]
    for _ in range(2):  # These losses follow updates, so they check the gradients too.
        expected, found = (float(step()) for step in steps)
        np.testing.assert_allclose(found, expected, rtol=1e-4, err_msg="The two steps differ.")
    return Comparison(
        measuring.time_in_turn(steps, seconds),
        (hand_first, auto_first),
        (
            traffic(hand.compiled).total(),
            sum(traffic(compiled).total() for compiled in auto.executables.values()),
        ),
        (
            measuring.bytes_on_fullest_device(hand.state),
            measuring.bytes_on_fullest_device((auto.state.params, auto.state.opt_state)),
        ),
        sum(leaf.nbytes for leaf in jax.tree.leaves(hand.state)),
    )


def report(results: dict[tuple[str, str], Comparison]) -> None:
    times, firsts, sent, held = [], [], [], []

    def row(case: tuple[str, str], pair: Any, unit: float, verdict: str) -> list[str]:
        return [*case, *(f"{value / unit:.1f}" for value in pair), verdict]

    for case, result in results.items():
        hand, auto = result.step_seconds.T
        verdict = measuring.against(float(np.median(auto / hand)), STEP_TARGET)
        times.append(row(case, np.median(result.step_seconds, axis=0), 1e-3, verdict))
        hand, auto = result.first_step_seconds
        firsts.append(row(case, (hand, auto), 1, measuring.against(auto / hand, FIRST_STEP_TARGET)))
        hand, auto = result.bytes_sent
        verdict = measuring.against(auto / hand, TRAFFIC_TARGETS.get(case))
        sent.append(row(case, (hand, auto), 1e6, verdict))
        share = result.bytes_held[1] / (result.whole_state_bytes / DEVICES)
        verdict = measuring.against(share, STATE_TARGET if LAYOUTS[case[1]].fsdp else None)
        held.append(row(case, result.bytes_held, 1e6, verdict))

    print(f"## Against hand-written JAX\n\n{measuring.describe_machine()}")
    header = ["workload", "layout", "hand-written", "autopar"]
    measuring.print_table("Milliseconds per step", [*header, "median ratio of turns"], times)
    measuring.print_table("Seconds to place, compile and step once", [*header, "ratio"], firsts)
    measuring.print_table("MB sent per device and step", [*header, "ratio"], sent)
    measuring.print_table(
        "MB of parameters and optimizer state per device",
        [*header, f"autopar over 1/{DEVICES} of the state"],
        held,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--layout", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    parser.add_argument("--seconds", type=float, default=6, help="spent timing each case")
    args = parser.parse_args()
    use_cpu_devices()
    # Neither side should pay for the process's first imports and first compilation.
    compare(Workload(vocab=16, width=16, mlp=16, rows=8, seq=8), LAYOUTS[args.layout[0]], 0)
    results = {}
    for workload in args.workload:
        for layout in args.layout:
            print(f"Measuring {workload} in {layout}", file=sys.stderr)
            results[workload, layout] = compare(WORKLOADS[workload], LAYOUTS[layout], args.seconds)
    report(results)


if __name__ == "__main__":
    main()

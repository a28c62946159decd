"""The planner's choice against the best of five hand-written layouts, and its predicted traffic."""

import argparse
import dataclasses
import sys
from typing import NamedTuple

import numpy as np

import autopar as ap
from autopar.sharding.mesh import describe
from benchmarks import measuring
from benchmarks.handwritten import HandwrittenTrainer
from benchmarks.hlo_traffic import traffic
from benchmarks.workloads import (
    LAYOUTS,
    OPTIMIZER,
    WORKLOADS,
    Workload,
    loss_fn,
    use_cpu_devices,
    weights_of,
)

STEP_TARGET, MEAN_TARGET, TRAFFIC_TARGET = 1.05, 0.9, 0.1


class Result(NamedTuple):
    plan: ap.Plan
    bytes_sent: int
    step_seconds: np.ndarray  # [round, each hand-written layout and then autopar]

    @property
    def best(self) -> int:
        return int(np.median(self.step_seconds[:, :-1], axis=0).argmin())

    @property
    def ratio(self) -> float:
        return float(np.median(self.step_seconds[:, -1] / self.step_seconds[:, self.best]))


def compare(workload: Workload, seconds: float) -> Result:
    model, batch = workload.model(), workload.batch()
    hands = [
        HandwrittenTrainer(weights_of(model), OPTIMIZER, batch, **dataclasses.asdict(layout))
        for layout in LAYOUTS.values()
    ]
    auto = ap.parallelize(model, OPTIMIZER, loss_fn, batch)
    steps = [*(lambda hand=hand: hand.step(batch) for hand in hands), lambda: auto.step(batch).loss]
    for _ in range(2):  # The second loss follows an update, so it checks the gradients too.
        *expected, found = (float(step()) for step in steps)
        np.testing.assert_allclose(expected, found, rtol=1e-4, err_msg="The steps differ.")
    sent = sum(traffic(compiled).total() for compiled in auto.executables.values())
    return Result(auto.plan, sent, measuring.time_in_turn(steps, seconds))


def report(results: dict[str, Result]) -> None:
    print(f"## The planner against hand-written JAX\n\n{measuring.describe_machine()}")
    times = [
        [
            name,
            *(f"{1e3 * seconds:.1f}" for seconds in np.median(result.step_seconds, axis=0)),
            describe(result.plan.mesh),
            measuring.against(result.ratio, STEP_TARGET),
        ]
        for name, result in results.items()
    ]
    mean = float(np.exp(np.mean([np.log(result.ratio) for result in results.values()])))
    times.append(
        ["geometric mean", *[""] * (len(LAYOUTS) + 2), measuring.against(mean, MEAN_TARGET)]
    )
    header = ["workload", *LAYOUTS, "planned", "its mesh", "over the best by hand"]
    measuring.print_table("Milliseconds per step", header, times)
    sent = []
    for name, (plan, found, _) in results.items():
        error = plan.traffic_bytes / found - 1
        verdict = f"{error:+.1%} ({'met' if abs(error) <= TRAFFIC_TARGET else 'MISSED'}: 10%)"
        sent.append([name, f"{plan.traffic_bytes / 1e6:.2f}", f"{found / 1e6:.2f}", verdict])
    header = ["workload", "predicted", "compiled HLO", "error"]
    measuring.print_table("MB sent per device and step", header, sent)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--seconds", type=float, default=20, help="spent timing each workload")
    args = parser.parse_args()
    use_cpu_devices()
    results = {}
    for name in args.workload:
        print(f"Measuring {name}", file=sys.stderr)
        results[name] = compare(WORKLOADS[name], args.seconds)
    report(results)


if __name__ == "__main__":
    main()

"""Pipelines: activation memory, idle time, and two stages on two cores against one.

The last part needs Linux, to pin a process to a core, and two idle cores.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from typing import Any
from unittest import mock

import jax
import numpy as np
import optax
from flax import nnx

import autopar as ap
from autopar import comm
from autopar.models import Llama, LlamaConfig
from autopar.pipeline.runner import StageRunner
from autopar.pipeline.schedules import idle_over_busy, make_schedule
from benchmarks.measuring import against, print_table

MICROBATCHES, ROWS, SEQ, VOCAB, LAYERS = 8, 4, 128, 256, 4


def llama_trainer(width: int, seq: int, stages: int, mode: str, microbatches: int) -> Any:
    """A trainer and its batch. One stage means no pipeline."""
    sizes = LlamaConfig(
        vocab_size=VOCAB,
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=LAYERS,
        num_attention_heads=4,
    )
    graph, shapes = nnx.split(nnx.eval_shape(lambda: Llama(sizes, rngs=nnx.Rngs(0))))
    rng = np.random.default_rng(0)
    weights = jax.tree.map(lambda x: rng.normal(x.ndim == 1, 0.02, x.shape).astype(x.dtype), shapes)
    batch = rng.integers(VOCAB, size=(ROWS * microbatches, seq + 1), dtype=np.int32)

    def loss_fn(model: Llama, ids: jax.Array) -> Any:
        logits = model(ids[:, :-1])
        return ap.mean(optax.softmax_cross_entropy_with_integer_labels(logits, ids[:, 1:]))

    pipeline = {"pp_config": {"split_spec": "layers", "schedule_mode": mode}}
    trainer = ap.parallelize(
        nnx.merge(graph, weights),
        optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3)),
        loss_fn,
        batch,
        mesh=ap.ProcessMesh(list(range(stages)), ["pp" if stages > 1 else "dp"]),
        config={
            "accumulate_steps": microbatches,
            **(pipeline if stages > 1 else {"dp_config": {}}),
        },
    )
    return trainer, batch


def live_activation_bytes(mode: str, microbatches: int) -> int:
    """The most floats that JAX holds on the first stage, beyond those before the first forward."""
    trainer, batch = llama_trainer(32, 32, 2, mode, microbatches)
    launch, device, held = StageRunner.launch, jax.devices()[0], []

    def measured(runner: StageRunner, task: Any, *args: Any) -> Any:
        results = launch(runner, task, *args)
        if task.stage == 0 and task.name.startswith(("prepare", "forward")):
            arrays = [x for x in jax.live_arrays() if not x.is_deleted()]
            held.append(
                sum(x.nbytes for x in arrays if x.dtype == "f4" and x.devices() == {device})
            )
        return results

    with mock.patch.object(StageRunner, "launch", measured):
        trainer.step(batch)
    return max(held) - held[0]


def print_memory() -> None:
    rows = []
    for mode in ("1F1B", "FThenB"):
        few, many = (live_activation_bytes(mode, count) for count in (8, 32))
        grows = f"{many / few:.2f}x ({'met' if many > 2 * few else 'MISSED'}: grows)"
        rows.append([mode, few, many, against(many / few, 1.0) if mode == "1F1B" else grows])
    header = ["schedule", "8 microbatches", "32 microbatches", "ratio"]
    print_table("Live activations on the first of 2 stages, in bytes", header, rows)


def print_idle() -> None:
    def idle(mode: str, stages: int, degree: int, count: int) -> float:
        schedule = make_schedule(mode, stages, degree, count)
        return idle_over_busy(schedule, dict.fromkeys(schedule.kinds, 1))

    def beside(found: float, formula: float) -> str:
        return f"{found:.4f} ({'met' if abs(found - formula) < 1e-12 else 'MISSED'})"

    rows = [
        [
            p,
            m,
            beside(idle("1F1B", p, 1, m), (p - 1) / m),
            beside(idle("VPP", p, 2, m), (p - 1) / (2 * m)),
            against(idle("ZBH1", p, 1, m) / idle("1F1B", p, 1, m), 0.5),
        ]
        for p, m in [(2, 8), (4, 8), (4, 32), (8, 32)]
    ]
    header = ["p", "m", "1F1B: (p-1)/m", "VPP, v=2: (p-1)/(vm)", "ZBH1 over 1F1B"]
    print_table("Idle time over busy time, with equal task times", header, rows)


def step_seconds(width: int, seq: int, stages: int, steps: int) -> float:
    trainer, batch = llama_trainer(width, seq, stages, "1F1B", MICROBATCHES)
    seconds = []
    for _ in range(steps + 2):
        start = time.perf_counter()
        trainer.step(batch).loss.block_until_ready()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[2:])


def run_rank(width: int, steps: int) -> None:
    core = sorted(os.sched_getaffinity(0))[int(os.environ["AUTOPAR_RANK"])]
    for thread in os.listdir("/proc/self/task"):
        os.sched_setaffinity(int(thread), {core})
    stages = comm.init_parallel_env().size()
    found = {"step": step_seconds(width, SEQ, stages, steps)}
    if stages > 1:
        # The same tasks and transfers with next to no arithmetic bound the host's cost.
        found["dispatch"] = step_seconds(8, 2, stages, steps)
    if comm.get_rank() == 0:
        print(json.dumps(found))


def print_speed(width: int, steps: int) -> None:
    def measure(processes: int) -> dict[str, float]:
        launcher = ["-m", "autopar", "launch", f"--nproc={processes}", "--devices-per-proc=1"]
        rank = ["-m", "benchmarks.pipeline", "--rank", f"--width={width}", f"--steps={steps}"]
        job = subprocess.run([sys.executable, *launcher, *rank], stdout=subprocess.PIPE, text=True)
        output = job.stdout
        if job.returncode:
            sys.exit(output)
        return json.loads(output[output.rindex("{") : output.rindex("}") + 1])

    one, two = measure(1), measure(2)
    speedup = one["step"] / two["step"]
    rows = [
        ["one core, no pipeline", f"{one['step'] * 1e3:.0f} ms", ""],
        [
            "2 stages in 2 processes, 1F1B",
            f"{two['step'] * 1e3:.0f} ms",
            f"{speedup:.2f}x as fast ({'met' if speedup >= 1.5 else 'MISSED'}: 1.5x)",
        ],
        [
            "dispatch and transfers: the same step at width 8",
            f"{two['dispatch'] * 1e3:.0f} ms",
            against(two["dispatch"] / two["step"], 0.1),
        ],
    ]
    title = f"A step of a {LAYERS}-layer Llama of width {width}, {MICROBATCHES} microbatches"
    print_table(title, ["", "median", "against"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = ["memory", "idle", "speed"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--width", type=int, default=192)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--rank", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1")
    jax.config.update("jax_platforms", "cpu")
    if args.rank:
        run_rank(args.width, args.steps)
        return
    jax.config.update("jax_num_cpu_devices", 2)
    if "memory" in args.parts:
        print_memory()
    if "idle" in args.parts:
        print_idle()
    if "speed" in args.parts:
        print_speed(args.width, args.steps)


if __name__ == "__main__":
    main()

"""The differential test: drawn combinations of features, each trained against plain JAX.

For many draws: `cd tests && python -m support.drawn_training FIRST_SEED END_SEED`.
With `--plan-only` they are only planned, which finds crashes and malformed Programs sooner.
With `--state` they are those of `drawn_state`. `--cover` prints seeds that meet every pair.
"""

import argparse
import collections
import functools
import gc
import itertools
import random
import re
import sys
import time
import traceback

import jax
import jax.numpy as jnp
import numpy as np
import optax

import autopar as ap
from autopar.planner.verdict import NoFitError
from support import drawn_models, drawn_state

# The tests meet every pair of these.
FEATURES = {
    "frontend": ["nnx", "linen", "dict", "equinox"],
    "tied": [False, True],
    "layers": ["unrolled", "scan", "nested"],
    "attention": [
        *("none", "grouped", "window", "padding", "prefix", "documents"),
        *("soft_cap", "bias", "sinks"),
    ],
    "experts": ["none", "dense", "dropless"],
    "amp": ["none", "O1", "O2", "float16"],
    "frozen": [False, True],
    "objectives": [1, 2],
    "microbatches": [1, 2, 3],
    "tight": [False, False, False, True],  # A search takes thrice as long as the rest of a draw.
    "layout": ["one_device", "data", "tensor", "pipeline"],
}
DETAILS = {
    "loss": ["weighted", "masked", "shifted"],
    "level": [0, 1, 2, 3],
    "recompute": ["none", "none", "dots", "full"],
    "schedule": ["1F1B", "FThenB", "ZBH1"],
    "unfrozen": [r"layers.*", r".*(table|up)", r".*(down|query|per_head)"],
    "odd": [False, False, True],
}
Draw = collections.namedtuple("Draw", ["seed", *FEATURES, *DETAILS])

AMP = {
    "none": None,
    "O1": {"dtype": "bfloat16", "level": "O1"},
    "O2": {"dtype": "bfloat16", "level": "O2"},
    "float16": {"dtype": "float16", "level": "O2"},
}
# Of the loss, and of the norm of a weight's change. Each is a few times the format's rounding.
TOLERANCES = {"none": (1e-5, 1e-3), "float16": (1e-3, 0.02)}
TOLERANCES |= dict.fromkeys(["O1", "O2"], (5e-3, 0.1))
RATE, MOMENTUM, SECOND_TRAINS = 0.5, 0.5, r".*(table|down)"


def draw(seed):
    pick = random.Random(seed).choice
    return Draw(seed, *map(pick, (FEATURES | DETAILS).values()))


def pairs_in(case):
    return set(itertools.combinations(zip(FEATURES, case[1:]), 2))


def all_pairs():
    levels = [[(name, level) for level in each] for name, each in FEATURES.items()]
    return {pair for two in itertools.combinations(levels, 2) for pair in itertools.product(*two)}


def covering_seeds(candidates=20_000):
    met, missing, seeds = [pairs_in(draw(seed)) for seed in range(candidates)], all_pairs(), []
    while missing:
        seeds.append(max(range(candidates), key=lambda seed: len(met[seed] & missing)))
        missing -= met[seeds[-1]]
    return seeds


def loss_of(kind, logits, batch):
    ids, mask = batch["ids"], batch["mask"]
    if kind == "weighted":
        return ap.mean(ap.softmax_cross_entropy(logits, ids[:, ::-1]), weights=mask)
    if kind == "shifted":
        return optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], ids[:, 1:]).mean()
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, ids[:, ::-1])
    return (losses * mask).sum() / mask.sum()


@functools.partial(jax.jit, static_argnums=0)
def _plain_loss(kind, logits, batch):
    labels, weights = batch["ids"][:, ::-1], batch["mask"]
    if kind == "shifted":
        labels, weights = jnp.roll(batch["ids"], -1, 1), jnp.ones_like(weights).at[:, -1].set(0)
    chosen = jnp.take_along_axis(jax.nn.log_softmax(logits), labels[..., None], -1)[..., 0]
    return -jnp.average(chosen, weights=weights)


def objectives_of(case):
    """By name, the kind of loss and the paths that it trains."""
    found = {"first": (case.loss, case.unfrozen if case.frozen else ".*")}
    other = "weighted" if case.loss == "shifted" else "shifted"
    return found | ({"second": (other, SECOND_TRAINS)} if case.objectives == 2 else {})


def plain_run(case, weights, steps):
    """Each step's loss, and the last weights, by SGD with momentum."""
    losses, velocities = [], collections.defaultdict(float)
    for name, batch in steps:
        kind, trains = objectives_of(case)[name]

        def loss_fn(weights, kind=kind, batch=batch):
            return _plain_loss(kind, drawn_models.plain_logits(case, weights, batch), batch)

        loss, grads = jax.device_get(jax.value_and_grad(loss_fn)(jax.device_put(weights)))
        losses.append(loss)
        for path in filter(re.compile(trains).fullmatch, weights):
            velocities[name, path] = MOMENTUM * velocities[name, path] + grads[path]
            weights = weights | {path: weights[path] - RATE * velocities[name, path]}
    return losses, weights


def _mesh_and_config(case):
    config = {"accumulate_steps": case.microbatches, "amp": AMP[case.amp]}
    sizes = {"dp": 1}
    if case.layout == "data":
        sizes = {"dp": 3 if case.odd else 2}
    elif case.layout == "tensor":
        sizes = {"dp": 2 if case.odd else 1, "mp": 2}
        plan = {r".*\.up": ap.ColWiseParallel(), r".*\.down": ap.RowWiseParallel()}
        if case.experts != "none" and case.level % 2:
            dim = len(drawn_models.STACKS[case.layers])
            plan = {r".*\.(up|down)": ap.Place([ap.Shard(dim)])}
        config["mp_config"] = {"parallelize_plan": plan}
    elif case.layout == "pipeline":
        sizes = {"pp": 2, "dp": 2 if case.odd else 1}
        config["pp_config"] = {"split_spec": "layers", "schedule_mode": case.schedule}
    if not case.tight:
        config |= {"dp_config": {"sharding_level": case.level}, "recompute": case.recompute}
    shape = list(sizes.values())
    return ap.ProcessMesh(np.arange(np.prod(shape)).reshape(shape), list(sizes)), config


def arguments_of(case, weights, batch):
    """Those of `parallelize`."""
    arguments, logits = drawn_models.build(case, weights)

    def loss_fn(kind):
        return lambda model, batch: loss_of(kind, logits(model, batch), batch)

    parts = {
        name: (optax.sgd(RATE, MOMENTUM), loss_fn(kind), None if trains == ".*" else trains)
        for name, (kind, trains) in objectives_of(case).items()
    }
    for index, key in enumerate(["optimizer", "loss_fn", "trainable"]):
        by_name = {name: part[index] or ".*" for name, part in parts.items()}
        arguments[key] = by_name if case.objectives == 2 else parts["first"][index]
    arguments["mesh"], config = _mesh_and_config(case)
    return arguments | {"example_batch": batch, "config": config}


def _tight_limit(arguments):
    """Just above the smallest footprint, which the refusal of too low a limit gives.

    It is for GPUs, so that no time goes into planning again for the CPU compiler's peak.
    """
    auto = {"cluster": f"h100-{len(arguments['mesh'].process_ids)}", "memory_limit": 1000}
    config = arguments["config"] | {"auto_config": auto, "recompute": "full"}
    # With no optimizer's state, the planner need not try to offload it.
    plain = optax.sgd(RATE)
    optimizer = dict.fromkeys(x, plain) if isinstance(x := arguments["optimizer"], dict) else plain
    try:
        ap.dry_run(**arguments | {"config": config, "optimizer": optimizer})
    except NoFitError as error:
        return auto | {"memory_limit": int(1.4 * error.least_bytes)}
    raise AssertionError("A step was planned in 1000 bytes.")


def engaged(plan):
    """What the plan really does, so that a run can tell what its draws have tested."""
    found = {kernel.kind for kernel in plan.kernels}
    found |= {"chunks"} if plan.recipe.loss_chunks > 1 else set()
    return found | (
        {"recompute"} if plan.recipe.config.get("recompute", "none") != "none" else set()
    )


def check(case, *, plan_only=False):
    """Two steps must equal plain JAX's. Returns what was `engaged`."""
    rng, first = np.random.default_rng(case.seed), drawn_models.first_weights(case)
    names = ["first", "second" if case.objectives == 2 else "first"]
    steps = [(name, drawn_models.batch_of(case, rng)) for name in names]
    arguments = arguments_of(case, first, steps[0][1])
    if case.tight:
        arguments["config"]["auto_config"] = _tight_limit(arguments)
    if plan_only:
        return engaged(ap.dry_run(**arguments).plan)
    trainer = ap.parallelize(**arguments)
    losses = [
        trainer.step(batch, name if case.objectives == 2 else None).loss for name, batch in steps
    ]
    expected_losses, expected = plain_run(case, first, steps)
    of_loss, of_change = TOLERANCES[case.amp]
    np.testing.assert_allclose(losses, expected_losses, rtol=of_loss)
    found = {path.replace("layers_", "layers."): np.array(x) for path, x in trainer.params.items()}
    assert found.keys() == expected.keys()
    for path, x in expected.items():
        error, change = np.linalg.norm(found[path] - x), np.linalg.norm(x - first[path])
        # A sum of large terms that cancel, as for a weight of a whole head, keeps their rounding.
        floor = 0.01 * (change > 0)
        allowed = of_change * max(change, floor)
        assert error <= allowed, f"{path} is off by {error} of {change}, and may be by {allowed}"
    return engaged(trainer.plan)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", type=int, nargs="*")
    for flag in ("--plan-only", "--state", "--cover"):
        parser.add_argument(flag, action="store_true")
    parser.add_argument("--seconds", type=float, default=np.inf, help="of CPU, to stop after")
    args = parser.parse_args()
    if args.cover:
        return print(covering_seeds())
    import conftest  # noqa: F401 - the tests' devices, XLA flags and checks of Programs

    jax.config.update("jax_compilation_cache_dir", None)  # No two draws are alike.
    gc.set_threshold(200_000, 20, 100)  # Python's default spends a tenth of the run on collecting.
    counts, start = collections.Counter(), time.process_time()
    for seed in range(*args.seeds):
        if time.process_time() - start > args.seconds:
            break
        case = drawn_state.draw(seed) if args.state else draw(seed)
        counts["draws"] += 1
        try:
            counts.update(
                drawn_state.check(case) if args.state else check(case, plan_only=args.plan_only)
            )
        except Exception as error:
            counts["failed"] += 1
            where = traceback.extract_tb(error.__traceback__)[-1]
            words = " ".join(str(error).split())[:400]
            print(f"FAIL {case}\n  {where.filename}:{where.lineno}: {words}", flush=True)
        print(f"through seed {seed}: {dict(counts)}", end="\r", file=sys.stderr)
    print(dict(counts))
    return bool(counts["failed"])


if __name__ == "__main__":
    sys.exit(main())

"""What a job of 2 processes x 4 devices runs. `python -m support.training_checks FOLDER`.

Each check's result, or its error, goes to FOLDER/RANK.json.
"""

import errno
import json
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import optax
from flax import nnx
from jax import lax
from jax.experimental import multihost_utils

import autopar as ap
from autopar import comm
from autopar.checkpoint import arrays as checkpoint_arrays
from autopar.checkpoint import restoring, saving
from autopar.pipeline.stacks import Cut
from autopar.pipeline.stages import Stages
from autopar.pipeline.state_placement import Held
from autopar.sharding.layout import Layout
from autopar.state.agreement import decided_once
from autopar.state.store import Store
from autopar.step.train_state import StateLayout, TrainState
from autopar.training import loader
from benchmarks.hlo_traffic import traffic
from support.saved_model import LEVEL_3, TENSOR_PARALLEL, Net, batch, digest, losses, make

PLANS = {
    "level_3": ({"dp": 8}, LEVEL_3),
    # Both processes hold every row.
    "mp_across": ({"mp": 2, "dp": 4}, {**TENSOR_PARALLEL, "accumulate_steps": 2}),
    "automatic": (None, None),
}
ROWS = [16, 16, 16, 13]


def own_rows(number, rows):
    rank = jax.process_index()
    share = slice(rows * rank // 2, rows * (rank + 1) // 2)
    return jax.tree.map(lambda x: x[share], batch(number, rows))


def train(trainer, is_split):
    """A plain batch, one from a loader, and then each process's own rows."""
    rest = list(enumerate(ROWS))[2:]
    found = losses(trainer, [0])
    found += [float(trainer.step(x).loss) for x in ap.shard_dataloader([batch(1)], trainer)]
    own = [(own_rows if is_split else batch)(*each) for each in rest]
    for each in ap.shard_dataloader(own, trainer, is_dataset_splitted=is_split):
        found.append(float(trainer.step(each).loss))
    return found


def checks(folder, rank):
    trainers = {name: make(*plan) for name, plan in PLANS.items()}
    for name, each in trainers.items():
        yield name, lambda each=each: train(each, is_split=True)
    trainer = trainers["level_3"]
    yield "plan", lambda: str(trainers["automatic"].plan)
    yield "decided_once", lambda: len(decided_once(lambda: "x" * (5_000_000 + rank)))
    yield "verify", lambda: trainer.verify(batch(0)).ok
    yield "evaluate", lambda: float(trainer.evaluate([batch(0), batch(1)]).loss)

    def resumed():
        trainer.save(folder / "from_2", extra=rank)
        unbroken = losses(trainer, [4]), digest(trainer)
        extra = trainer.restore(folder / "from_2").extra
        return [(losses(trainer, [4]), digest(trainer)) == unbroken, extra]

    def restored():
        trainers["mp_across"].restore(folder / "from_1")
        return float(trainers["mp_across"].evaluate([batch(0), batch(1)]).loss)

    def loaded():
        other = trainers["mp_across"]
        other.load_weights(trainer.params)
        pair = (np.asarray(ap.unshard(each.params["down.kernel"])) for each in (trainer, other))
        return np.array_equal(*pair)

    def failed_write():
        full = OSError(errno.ENOSPC, "No space left on device")
        write = full if rank == 1 else checkpoint_arrays.write_blocks
        with mock.patch.object(checkpoint_arrays, "write_blocks", side_effect=write):
            trainer.save(folder / "from_2")
            trainer.wait()

    def stages():
        """Each process holds some rows of a leaf, and only process 1 has the step."""
        whole = np.arange(15, dtype=np.float32).reshape(5, 3)
        shapes = TrainState(np.int32(7), {"w": whole}, None, None, None)

        mesh = ap.ProcessMesh([0, 4], ["pp"])
        layout = StateLayout(shapes, [Layout.replicated(0), Layout.replicated(2)], mesh)

        def cut_at(row, w):
            homes = [Held((1,)), Held((0, 1), Cut(0, (row, 5 - row)))]
            store = Store(layout, Stages(mesh.jax_mesh, 0), homes)
            return store.with_leaves({0: np.asarray(7), 1: w})

        saver, target = saving.Saver(), cut_at(1, 0 * whole)
        saver.save(folder / "stages", cut_at(3, whole), None, None)
        saver.wait()
        target.overwrite(restoring.read_state(folder / "stages" / "7", target).shards)
        return np.asarray(target.arrays[1 + rank]).ravel().tolist()

    def load(batches, **options):
        return len(list(ap.shard_dataloader(batches, trainer, **options)))

    def interleaved():
        """As on a pod, each process's devices hold rows that lie apart."""
        mesh = ap.ProcessMesh([[0, 1], [4, 5], [2, 3], [6, 7]], ["dp", "mp"])
        own = [{"x": np.arange(4) + 10 * rank, "t": 0.5, "all": ap.Whole(np.arange(3))}] * 3
        with mock.patch.object(loader._Batch, "exchanged", side_effect=AssertionError):
            *_, last = ap.shard_dataloader(own, mesh, is_dataset_splitted=True)
        return [np.asarray(ap.unshard(last["x"])).tolist(), last["t"], last["all"].value.tolist()]

    def shared_rows():
        """Each block of rows lies in both processes."""
        mesh = ap.ProcessMesh([[0, 4], [1, 5], [2, 6], [3, 7]], ["dp", "mp"])
        with mock.patch.object(comm, "all_gather", side_effect=AssertionError):
            (x,) = ap.shard_dataloader([np.arange(4) + 10 * rank], mesh, is_dataset_splitted=True)
        return [shard.data.tolist() for shard in x.addressable_shards]

    def needed_rows():
        def read(numbers):
            seen.update(numbers)
            return jax.tree.map(lambda x: x[list(numbers)], batch(0))

        mesh, seen = ap.ProcessMesh([0, 1, 4, 5, 2, 3, 6, 7], ["dp"]), set()
        (found,) = loader.read_onto_devices([range(16)], mesh, read)
        return [sorted(seen), np.array_equal(ap.unshard(found["x"]), batch(0)["x"])]

    def other_program():
        def loss_fn(model, batch):
            return (model(batch["x"]) ** 2).mean() if rank else model(batch["x"]).mean()

        ap.parallelize(Net(), optax.sgd(1), loss_fn, config=LEVEL_3).evaluate([batch(0)])

    def linear(seed=0):
        return nnx.Linear(6, 8, rngs=nnx.Rngs(seed))

    def start(model=linear, optimizer=None, **options):
        def loss_fn(model, batch):
            return model(batch["x"]).mean()

        optimizer = optimizer or optax.sgd(1)
        return ap.parallelize(model, optimizer, loss_fn, config=LEVEL_3, **options)

    def injected(rate):
        return optax.inject_hyperparams(optax.sgd)(rate)

    def set_rate(rate):
        each = start(optimizer=injected(0.1))
        each.state.opt_state.hyperparams["learning_rate"] = rate
        each.step(batch(0))
        return float(each.state.opt_state.hyperparams["learning_rate"])

    def failed_check():
        def refuse(is_bad):
            if is_bad:
                raise ValueError("bad batch")

        def loss_fn(model, x):
            jax.debug.callback(refuse, (x > 50).any())
            return model(x).mean()

        each, x = ap.parallelize(linear, optax.sgd(1), loss_fn, config=LEVEL_3), batch(0)["x"]
        each.step(x)
        before = digest(each)
        try:
            each.step(x + 100)
        except (ap.AutoparError, jax.errors.JaxRuntimeError) as error:
            return str(error), digest(each) == before

    def own_scatters():
        """For each spelling in a user's shard_map: if it is right, and its collectives."""
        mesh = jax.make_mesh((2, 4), ("a", "b"))
        whole = np.arange(8 * 8 * 4, dtype=np.float32).reshape(8, 8, 4)
        spec = jax.P(("a", "b"))

        def unreduced(x):
            x = lax.pcast(x, ("a", "b"), to="unreduced")
            return lax.psum_scatter(x, ("a", "b"), scatter_dimension=1, tiled=True)

        def gathered(x):
            return jax.grad(lambda row: (lax.all_gather(row, ("a", "b")) * x[0]).sum())(x[0, 0])

        def in_pairs(x):
            pairs = [[0, 2], [1, 3]]
            return lax.psum_scatter(x[0], "b", axis_index_groups=pairs, tiled=True)

        by_pair = whole.reshape(2, 2, 2, 2, 4, 4).sum(1).swapaxes(1, 2)
        cases = [(fn, whole.sum(0)) for fn in (unreduced, gathered)] + [(in_pairs, by_pair)]
        x = jax.device_put(whole, jax.NamedSharding(mesh, spec))
        for fn, expected in cases:
            run = jax.jit(jax.shard_map(fn, mesh=mesh, in_specs=spec, out_specs=spec))
            run = run.lower(x).compile()
            found = multihost_utils.process_allgather(run(x), tiled=True)
            yield np.array_equal(found.ravel(), expected.ravel()), sorted(traffic(run))

    yield "own_scatters", lambda: list(own_scatters())
    yield "failed_check", failed_check
    yield "other_weights", lambda: start(linear(rank))
    yield "other_factory", lambda: start(lambda: linear(rank))
    yield "other_seed", lambda: start(seed=rank)
    yield "other_rate", lambda: start(optimizer=optax.sgd(0.1 + rank)).step(batch(0))
    yield "other_injected_rate", lambda: start(optimizer=injected(0.1 + rank))
    yield "other_edit", lambda: set_rate(0.5 + rank)
    yield "same_edit", lambda: set_rate(0.5)
    yield "other_load", lambda: trainer.load_weights({"norm.mean": np.full(13, rank, np.float32)})
    yield "resumed", resumed
    yield "restored", restored
    yield "loaded", loaded
    yield "failed_write", failed_write
    yield "not_shared", lambda: (trainer.save(folder / f"private_{rank}"), trainer.wait())
    yield "not_seen", lambda: trainer.restore(folder / ("elsewhere" if rank else "from_1"))
    yield "stages", stages
    yield "collectives", lambda: sorted(traffic(trainer.executables["step"]))
    yield "other_rows", lambda: trainer.evaluate([batch(0, 8 + 16 * rank)])
    yield "other_values", lambda: trainer.evaluate([batch(rank, 32)])
    yield "other_program", other_program
    yield "interleaved", interleaved
    yield "shared_rows", shared_rows
    yield "needed_rows", needed_rows
    yield "unseeded", lambda: load([batch(rank)])
    yield "ran_out", lambda: load([batch(0)] * (3 - rank), is_dataset_splitted=True)
    yield "other_width", lambda: load([np.zeros((8, 2 + rank))], is_dataset_splitted=True)
    yield "bad_batch", lambda: load([{"x": "text"} if rank else batch(0)])
    yield "still_usable", lambda: bool(np.isfinite(losses(trainer, [0])).all())


if __name__ == "__main__":
    folder, results = Path(sys.argv[1]), {}
    for name, check in checks(folder, jax.process_index()):
        try:
            results[name] = check()
        except ap.AutoparError as error:
            results[name] = f"AutoparError: {error}"
    (folder / f"{jax.process_index()}.json").write_text(json.dumps(results))

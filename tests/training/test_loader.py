import itertools
import threading

import grain
import jax
import numpy as np
import pytest

import autopar as ap
from support.saved_model import TENSOR_PARALLEL, batch, losses, make

MESH = {"dp": 4, "mp": 2}


class Tensor:
    """As much of a PyTorch tensor as NumPy sees."""

    def __init__(self, values):
        self._values = values

    def __array__(self, dtype=None, copy=None):
        return self._values


def test_a_step_takes_its_batches_as_they_lie_and_gives_the_same_losses():
    trainer = make(MESH, TENSOR_PARALLEL)
    start = jax.tree.map(np.array, trainer.state)
    expected = [*losses(trainer, range(2)), float(trainer.step(batch(2, rows=13)).loss)]
    trainer.state = start
    *full, ragged = ap.shard_dataloader([batch(0), batch(1), batch(2, rows=13)], trainer)
    assert ap.local_value(full[0]["x"]).shape == (4, 6)
    with jax.transfer_guard("disallow_explicit"):
        found = [trainer.step(each).loss for each in full]
    assert list(map(float, [*found, trainer.step(ragged).loss])) == expected
    assert len(trainer.executables) == 2


@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.parametrize(
    "source",
    [
        grain.MapDataset.range(16).batch(8),
        grain.MapDataset.range(16).to_iter_dataset().batch(8),
        [Tensor(np.arange(8)), Tensor(np.arange(8, 16))],
    ],
)
def test_any_iterable_can_be_read_for_several_epochs(source, prefetch):
    loader = ap.shard_dataloader(source, MESH, prefetch=prefetch)
    for _ in range(2):
        batches = list(loader)
        assert np.concatenate(batches).tolist() == list(range(16))
        assert ap.placements_of(batches[0]) == [ap.Shard(0), ap.Replicate()]


def test_it_reads_ahead_so_far_and_loses_nothing_when_a_loop_breaks():
    buffer, read = np.zeros(8), threading.Semaphore(0)

    def refilling():
        for number in range(6):
            buffer[:] = number
            read.release()
            yield buffer

    loader = ap.shard_dataloader(refilling(), MESH, prefetch=2)
    (first,) = itertools.islice(loader, 1)
    assert all(read.acquire(timeout=60) for _ in range(3))
    assert not read.acquire(timeout=0.2)
    assert [x[0] for x in jax.device_get([first, *loader])] == list(range(6))


def test_the_thread_ends_with_the_loop():
    before = set(threading.enumerate())
    for _ in ap.shard_dataloader([np.zeros(8)] * 9, MESH):
        (thread,) = set(threading.enumerate()) - before
        break
    thread.join(60)
    assert not thread.is_alive()


def test_an_error_comes_after_the_batches_before_it():
    def failing():
        yield np.zeros(8)
        raise KeyError("label")

    batches = ap.shard_dataloader(failing(), MESH)
    next(batches)
    with pytest.raises(KeyError, match="label"):
        next(batches)


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        (batch(0), r"not a dict. For one batch, pass \[batch\]"),
        (batch, "not a function"),
        ([{"x": np.zeros(8), "y": np.zeros(4)}], r"batch\['y'\] has 4"),
    ],
)
def test_bad_input_is_refused(batches, message):
    with pytest.raises(ap.AutoparError, match=message):
        list(ap.shard_dataloader(batches, MESH))

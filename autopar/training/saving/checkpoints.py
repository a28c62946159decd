"""Saving and restoring. Every process makes these calls, and all succeed or all raise."""

import contextlib
import functools
import json
import os
import shutil
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from autopar.comm.agreement import on_each, on_first
from autopar.errors import AutoparError
from autopar.training.agreement import agreed_step
from autopar.training.pieces import HostLeaf, Leaf, Piece, fill, leaves_of, to_host
from autopar.training.saving import checkpoint_folders as folders
from autopar.training.state import TrainState

_BACKGROUND = "checkpoints"
# One for the process, so that any trainer's `restore` finds what another has just saved.
_pending: list[futures.Future] = []


@dataclass(frozen=True)
class Restored:
    step: int
    # What `save` was given in process 0.
    extra: Any


def save(
    directory: Any, shapes: TrainState, pieces: Sequence[Piece], keep: int | None, extra: Any
) -> None:
    wait()
    root = _directory(directory)
    if keep is not None and not (isinstance(keep, int | np.integer) and keep > 0):
        raise AutoparError(f"keep is {keep!r}. Give 1 or more, or None to keep every step.")
    try:
        extra = json.loads(json.dumps(extra))  # a copy, since the caller goes on changing it
    except (TypeError, ValueError) as error:
        raise AutoparError(f"extra must be something that JSON can hold: {error}.") from None
    # Orbax cannot store an array without elements.
    leaves = [host for host in to_host(leaves_of(shapes), pieces) if host.boxes]
    step = agreed_step("save(...)", pieces)
    with _writing(root):
        folder = root / on_first("save(...)", lambda: folders.begin(root, step).name)
    _pending.append(_writer().submit(_write, folder, step, leaves, keep, extra))


def wait() -> None:
    while _pending:
        futures.wait(_pending)  # Ctrl-C here leaves it pending
        _pending.pop().result()


def find(directory: Any, *, missing_ok: bool) -> Path | None:
    """The step to restore, as process 0 sees the directory."""
    wait()
    root = _directory(directory)

    def look() -> str | None:
        try:
            folder = folders.latest(root)
        except OSError as error:
            raise AutoparError(f"Cannot read {root}: {error.strerror}.") from error
        return None if folder is None else str(folder.relative_to(root))

    name = on_first("restore(...)", look)
    if name is None and not missing_ok:
        raise AutoparError(
            f"There is no checkpoint in {root}. Check the path, or pass missing_ok=True to start "
            "afresh when there is none."
        )
    return None if name is None else root / name


def restore(
    folder: Path, shapes: TrainState, pieces: Sequence[Piece]
) -> tuple[list[Any], Restored]:
    """A new array for each piece."""
    manifest = on_first("restore(...)", lambda: folders.read_manifest(folder))
    arrays: list[Any] = []
    on_each("restore(...)", lambda: arrays.extend(_read(folder, leaves_of(shapes), pieces)))
    return arrays, Restored(**manifest)


def _write(
    folder: Path, step: int, leaves: Sequence[HostLeaf], keep: int | None, extra: Any
) -> None:
    from autopar.training.saving import checkpoint_arrays  # Orbax is slow to import

    def write_share() -> None:
        _refuse_nan(leaves, step, folder.parent)
        if not folder.is_dir():
            raise AutoparError(
                f"This process cannot see {folder}, which process 0 made. Save to a file system "
                "that all hosts share, and from one job at a time."
            )
        checkpoint_arrays.write_blocks(folder, leaves)

    def commit() -> None:
        checkpoint_arrays.merge_shares(folder)
        folders.commit(folder, step, extra, keep)

    try:
        with _writing(folder.parent / str(step)):
            on_each(f"save(step {step})", write_share, channel=_BACKGROUND)
            on_first(f"save(step {step})", commit, channel=_BACKGROUND)
    except AutoparError:
        # The disk may be full. Another process cannot know that process 0 is not committing.
        if jax.process_index() == 0:
            shutil.rmtree(folder, ignore_errors=True)
        raise


def _refuse_nan(leaves: Sequence[HostLeaf], step: int, root: Path) -> None:
    """A run that has diverged would push its good checkpoints out."""
    for host in leaves:
        if host.leaf.field == "params" and any(np.isnan(x).any() for x in host.blocks.values()):
            raise AutoparError(
                f"Step {step} was not saved, because {host.leaf.path} holds NaN. Go back to an "
                f"earlier step in {root}, with a lower learning rate or gradient clipping."
            )


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:  # TensorStore raises ValueError
        raise AutoparError(
            f"Cannot write {path}: {_brief(error)}. Check its permissions and its free space. "
            "Earlier steps are as they were."
        ) from error


def _read(folder: Path, leaves: Sequence[Leaf], pieces: Sequence[Piece]) -> list[Any]:
    from autopar.training.saving import checkpoint_arrays

    reading = "its index"
    try:
        stored = checkpoint_arrays.open_arrays(folder)
        _check_fit(folder, stored, leaves)
        arrays = []
        for piece in pieces:
            leaf = leaves[piece.leaf]
            reading, source = leaf.name, stored.get(leaf.name)
            arrays.append(piece.array if source is None else fill(piece, leaf.shape, source))
        return arrays
    except (OSError, ValueError) as error:
        raise folders.damaged(folder, f"{reading} cannot be read ({_brief(error)})") from error


def _check_fit(folder: Path, stored: dict[str, Any], leaves: Sequence[Leaf]) -> None:
    saved = {name: f"{x.dtype.numpy_dtype}{list(x.shape)}" for name, x in stored.items()}
    wanted = {x.name: f"{x.dtype}{list(x.shape)}" for x in leaves if all(x.shape)}
    faults = [
        f"  {name} is {saved.get(name, 'absent')} there and {wanted.get(name, 'absent')} here\n"
        for name in wanted | saved
        # A run may change its `amp`.
        if saved.get(name) != wanted.get(name) and not name.startswith("loss_scale.")
    ]
    if faults:
        more = f"  and {len(faults) - 5} more\n" if len(faults) > 5 else ""
        raise AutoparError(
            f"The checkpoint {folder} does not fit this trainer:\n{''.join(faults[:5])}{more}"
            "Use the model and optimizer that saved it, or take only its weights with "
            "load_weights. The trainer's state is unchanged."
        )


def _brief(error: Exception) -> str:
    return str(error).partition(" [source locations")[0].partition(" [tensorstore_spec")[0]


def _directory(directory: Any) -> Path:
    name = os.fspath(directory) if isinstance(directory, str | os.PathLike) else None
    if not name or "://" in name:
        raise AutoparError(
            f"The checkpoint directory is {directory!r}. Give a path on a file system; for a "
            "bucket, mount it first."
        )
    return Path(name).expanduser().resolve()


@functools.cache
def _writer() -> futures.Executor:
    writer = futures.ThreadPoolExecutor(1, "autopar.save")
    # By the time of `atexit`, the thread pools that a save needs take no more work.
    register: Callable[..., None] = threading._register_atexit  # type: ignore[attr-defined]
    register(_wait_at_exit)
    return writer


def _wait_at_exit() -> None:
    try:
        wait()
    except Exception as error:
        sys.excepthook(type(error), error, error.__traceback__)
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)  # nothing else can still change the exit status

"""The record of a run: JSON Lines, TensorBoard, and the curves to plot."""

import contextlib
import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TextIO

from autopar.cli.config import RunConfig
from autopar.errors import AutoparError
from autopar.models.extras import import_extra


class RunLog:
    def __init__(self, file: TextIO | None, board: Any) -> None:
        self._file, self._board = file, board
        self.curves: dict[str, dict[int, float]] = {"loss": {}, "eval_loss": {}}

    def write(self, step: int, figures: Mapping[str, float]) -> None:
        # JSON has no NaN.
        record = {"step": step} | {k: x if math.isfinite(x) else None for k, x in figures.items()}
        self._note(record)
        if self._file is not None:
            self._file.write(json.dumps(record) + "\n")
        if self._board is not None:
            for name, value in figures.items():
                self._board.add_scalar(name, value, step)

    def recall(self, step: int) -> None:
        """Take the curves up to `step` from the file, so that the plot shows the whole run."""
        if self._file is None or not Path(self._file.name).is_file():
            return
        with open(self._file.name, "rb") as lines:
            line = b"\n"
            for line in lines:
                # A run that was killed may have left half a line.
                with contextlib.suppress(ValueError, KeyError, TypeError):
                    if (record := json.loads(line))["step"] <= step:
                        self._note(record)
        if not line.endswith(b"\n"):
            self._file.write("\n")

    def _note(self, record: Mapping[str, Any]) -> None:
        for name, curve in self.curves.items():
            if record.get(name) is not None:
                curve[record["step"]] = float(record[name])


@contextlib.contextmanager
def open_run_log(config: RunConfig) -> Iterator[RunLog]:
    file = board = None
    with contextlib.ExitStack() as stack:
        if config.log_file is not None:
            with writing(config.log_file, "log_file") as path:
                file = stack.enter_context(path.open("a", buffering=1, encoding="utf-8"))
        if config.tensorboard is not None:
            library = import_extra("tensorboardX", "tensorboard", "Logging to TensorBoard")
            with writing(config.tensorboard, "tensorboard") as path:
                board = stack.enter_context(library.SummaryWriter(str(path), flush_secs=10))
        yield RunLog(file, board)


@contextlib.contextmanager
def writing(name: str, key: str) -> Iterator[Path]:
    """The path that the config's `key` names, once its parent exists."""
    try:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        yield Path(name)
    except OSError as error:
        raise AutoparError(f"Cannot write {name}: {error.strerror}. Check {key}.") from None

"""The loop of `autopar train`."""

import math
import time
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

import autopar as ap
from autopar.cli.config import RunConfig
from autopar.cli.data import Data, open_data
from autopar.cli.devices import describe_devices, start_devices
from autopar.cli.job import parallelize_arguments
from autopar.cli.progress import Progress, open_progress
from autopar.errors import AutoparError


def train(config: RunConfig) -> None:
    start_devices()
    silent = jax.process_index() != 0
    with (
        open_data(config.data) as data,
        open_progress(config.steps, config.log_file, silent=silent) as progress,
    ):
        progress.say(describe_devices())
        trainer = ap.parallelize(**parallelize_arguments(config, data))
        progress.say(trainer.plan)
        loop = _Loop(trainer, config, data, progress)
        loop.evaluate(0)
        stride = config.eval_every or config.steps
        for start in range(0, config.steps, stride):
            stop = min(start + stride, config.steps)
            loop.train(start, stop)
            loop.evaluate(stop)


class _Loop:
    def __init__(self, trainer: Any, config: RunConfig, data: Data, progress: Progress) -> None:
        self.trainer, self.config, self.data, self.progress = trainer, config, data, progress
        self.batches = data.training_batches(config.seed)
        self.last_finish = 0.0

    def train(self, start: int, stop: int) -> None:
        """Run steps `start + 1` to `stop`. When it returns, all their losses were finite."""
        self.last_finish = time.perf_counter()
        batch = self.batches[start]
        for step in range(start + 1, stop + 1):
            output = self.trainer.step(batch)
            batch = self.batches[step]  # Read while the devices work.
            self._record(step, output)

    def evaluate(self, step: int) -> None:
        if self.data.held_out is not None:
            output = self.trainer.evaluate(self.data.held_out_batches(self.config.eval_batches))
            figures = {f"eval_{name}": value for name, value in _figures(output).items()}
            self.progress.record(step, figures, show=True)
            _check_finite(figures["eval_loss"], f"The held-out loss after step {step}")

    def _record(self, step: int, output: Any) -> None:
        figures = _figures(output)
        now = time.perf_counter()
        if step > 1:  # The first step's time is mostly compilation.
            section = self.config.data
            unit, each = ("examples", 1) if section.function else ("tokens", section.seq_len)
            figures[f"{unit}_per_second"] = section.batch_size * each / (now - self.last_finish)
        self.last_finish = now
        show = step % self.config.log_every == 0 or step in (1, self.config.steps)
        self.progress.record(step, figures, show=show)
        _check_finite(figures["loss"], f"The loss at step {step}")


def _figures(output: Any) -> dict[str, float]:
    """The loss, and the scalars of a dict that the loss function returned beside it."""
    aux = output.aux if isinstance(output.aux, Mapping) else {}
    scalars = {
        str(name): float(value)
        for name, value in aux.items()
        if name not in ("step", "loss")
        and isinstance(value, jax.Array | np.ndarray)
        and value.ndim == 0
    }
    return {"loss": float(output.loss), **scalars}


def _check_finite(loss: float, subject: str) -> None:
    if not math.isfinite(loss):
        raise AutoparError(
            f"{subject} is {loss}, so the run stopped. Try a lower optimizer.learning_rate, "
            "or set optimizer.clip_norm; if it is early, check the data and the loss function."
        )

"""The checkpoints of a run: the trainer's state, and the position in the data."""

import tempfile
from pathlib import Path

import autopar as ap
from autopar.cli.config import CheckpointSection
from autopar.comm.agreement import on_first
from autopar.errors import AutoparError


class RunState:
    """How far a run has come. Without a directory, nothing is saved or restored."""

    def __init__(self, trainer: ap.Trainer, section: CheckpointSection) -> None:
        self._trainer, self._section = trainer, section
        self.step = self.examples_read = 0
        if (directory := section.directory) is not None:
            restored = trainer.restore(directory, missing_ok=True)
            on_first("autopar train", lambda: _check_writable(Path(directory).expanduser()))
            if restored is not None:
                self.step = restored.step
                # A script may have saved it, with no position.
                if isinstance(restored.extra, dict):
                    self.examples_read = restored.extra.get("examples_read", 0)
        self._saved_step = self.step

    def advance(self, examples: int) -> None:
        self.step += 1
        self.examples_read += examples
        if self.step % self._section.every == 0:
            self.save()

    def save(self) -> None:
        section = self._section
        if section.directory is not None and self.step != self._saved_step:
            extra = {"examples_read": self.examples_read}
            self._trainer.save(section.directory, keep=section.keep, extra=extra)
            self._saved_step = self.step


def _check_writable(directory: Path) -> None:
    """Now, and not hours later."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise AutoparError(
            f"Cannot write in {directory}: {error.strerror}. Check checkpoint.directory."
        ) from None

"""Shows a run: a progress bar on a terminal, plain lines elsewhere, and a JSON Lines log."""

import contextlib
import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TextIO

import rich.console
import rich.progress

from autopar.errors import AutoparError


class Progress:
    def __init__(self, bar: rich.progress.Progress, steps: int, log: TextIO | None) -> None:
        self._bar, self._steps, self._log = bar, steps, log
        self._task = bar.add_task("compiling", total=steps)

    def say(self, text: object) -> None:
        self._bar.console.out(text, highlight=False)

    def record(self, step: int, figures: Mapping[str, float], *, show: bool) -> None:
        """Log figures. Without `show`, they only move the bar."""
        if self._log is not None:
            # JSON has no NaN.
            values = {name: x if math.isfinite(x) else None for name, x in figures.items()}
            self._log.write(json.dumps({"step": step, **values}) + "\n")
        text = "  ".join(_figure(name, value) for name, value in figures.items())
        on_bar = "loss" in figures and not self._bar.disable
        if on_bar:
            self._bar.update(self._task, completed=step, description=text)
        elif show:
            self.say(f"step {step}/{self._steps}  {text}")


def _figure(name: str, value: float) -> str:
    if name.endswith("_per_second"):
        return f"{value:,.0f} {name.removesuffix('_per_second')}/s"
    return f"{name} {value:.4f}"


@contextlib.contextmanager
def open_progress(steps: int, log_file: str | None, *, silent: bool) -> Iterator[Progress]:
    """With `silent`, as in every process but the first, nothing is printed or written."""
    console = rich.console.Console(quiet=silent)
    bar = rich.progress.Progress(
        rich.progress.BarColumn(bar_width=24),
        rich.progress.MofNCompleteColumn(),
        rich.progress.TimeRemainingColumn(elapsed_when_finished=True),
        rich.progress.TextColumn("{task.description}", markup=False),
        console=console,
        disable=not console.is_interactive,
        refresh_per_second=4,
    )
    with contextlib.ExitStack() as stack:
        log = None if silent or log_file is None else stack.enter_context(_open_log(log_file))
        if not bar.disable:
            stack.enter_context(bar)
        yield Progress(bar, steps, log)


def _open_log(name: str) -> TextIO:
    path = Path(name).expanduser()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        return path.open("a", buffering=1, encoding="utf-8")
    except OSError as error:
        raise AutoparError(f"Cannot write {path}: {error.strerror}. Check log_file.") from None

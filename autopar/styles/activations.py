"""Styles that pin what a module takes and returns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from autopar.errors import AutoparError
from autopar.sharding.layout import Layout, state_of
from autopar.sharding.marker import pin
from autopar.sharding.mesh import ProcessMesh
from autopar.sharding.placements import Placement, Replicate, Shard
from autopar.styles.base import ModelPins, Module, Style, per_axis


@dataclass(frozen=True)
class PinArray:
    """A hook that pins one array among a module's inputs or outputs."""

    path: str
    side: str  # "input" or "output"
    position: int
    mesh: ProcessMesh
    placements: tuple[tuple[int, Placement], ...]

    def __call__(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.side == "output":
            return self._pinned(call(*args, **kwargs))
        args, values = self._pinned((args, list(kwargs.values())))
        return call(*args, **dict(zip(kwargs, values)))

    def _pinned(self, tree: Any) -> Any:
        leaves, structure = jax.tree.flatten(tree)
        arrays = [i for i, leaf in enumerate(leaves) if isinstance(leaf, jax.Array | np.ndarray)]
        if self.position >= len(arrays):
            raise AutoparError(
                f"The plan pins {self.side} {self.position} of module {self.path!r}, which has "
                f"{len(arrays)} array {self.side}s. Give fewer placements, or pin another module."
            )
        x = leaves[arrays[self.position]]
        layout = Layout.replicated(x.ndim)
        try:
            for axis, placement in self.placements:
                layout = layout.with_state(axis, state_of(placement, x.ndim))
        except AutoparError as error:
            raise AutoparError(
                f"The plan pins the {self.side} of module {self.path!r}, which has shape "
                f"{list(x.shape)}. {error}"
            ) from None
        axes = [axis for axis, _ in self.placements]
        leaves[arrays[self.position]] = pin(x, self.mesh, layout, axes)
        return jax.tree.unflatten(structure, leaves)


def pin_side(
    pins: ModelPins, module: Module, side: str, placements: Any, axis: int, position: int = 0
) -> None:
    """Pin the `position`th array of a module's "input" or "output"."""
    pairs = per_axis(pins, placements, axis)
    for pinned_axis, placement in pairs:
        pins.claim(f"{side} {position} of module {module.path!r}", pinned_axis, repr(placement))
    pins.add_hook(module.path, PinArray(module.path, side, position, pins.mesh, pairs))


@dataclass(frozen=True)
class _PrepareLayer(Style):
    placements: Placement | Sequence[Any]

    def _pin(self, pins: ModelPins, module: Module, side: str, axis: int) -> None:
        given = self.placements
        is_nested = isinstance(given, list | tuple) and not all(
            isinstance(entry, Placement) for entry in given
        )
        for position, placements in enumerate(given if is_nested else [given]):  # type: ignore[arg-type]
            if placements is not None:
                pin_side(pins, module, side, placements, axis, position)


@dataclass(frozen=True)
class PrepareLayerInput(_PrepareLayer):
    """Pin a module's first array argument, or, given a list of lists or None, each in turn."""

    def pin_module(self, pins: ModelPins, module: Module, axis: int) -> None:
        self._pin(pins, module, "input", axis)


@dataclass(frozen=True)
class PrepareLayerOutput(_PrepareLayer):
    """Pin a module's first array result, or, given a list of lists or None, each in turn."""

    def pin_module(self, pins: ModelPins, module: Module, axis: int) -> None:
        self._pin(pins, module, "output", axis)


@dataclass(frozen=True)
class _SequenceParallel(Style):
    # Paddle's option. No layout here needs a transpose, so it changes nothing.
    need_transpose: bool = False
    # The sequence dim of the activations.
    dim: int = field(default=1, kw_only=True)


@dataclass(frozen=True)
class SequenceParallelBegin(_SequenceParallel):
    """Split the module's output along the sequence."""

    def pin_module(self, pins: ModelPins, module: Module, axis: int) -> None:
        pin_side(pins, module, "output", Shard(self.dim), axis)


@dataclass(frozen=True)
class SequenceParallelEnd(_SequenceParallel):
    """Gather the sequence before the module."""

    def pin_module(self, pins: ModelPins, module: Module, axis: int) -> None:
        pin_side(pins, module, "input", Replicate(), axis)


@dataclass(frozen=True)
class SequenceParallelEnable(_SequenceParallel):
    """Split the sequence for this module only."""

    def pin_module(self, pins: ModelPins, module: Module, axis: int) -> None:
        pin_side(pins, module, "input", Shard(self.dim), axis)
        pin_side(pins, module, "output", Replicate(), axis)


@dataclass(frozen=True)
class SequenceParallelDisable(_SequenceParallel):
    """Gather the sequence for this module only."""

    def pin_module(self, pins: ModelPins, module: Module, axis: int) -> None:
        pin_side(pins, module, "input", Replicate(), axis)
        pin_side(pins, module, "output", Shard(self.dim), axis)

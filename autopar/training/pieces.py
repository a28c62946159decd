"""The state as it lies on the devices, piece by piece. Checkpoints need nothing else of a trainer."""

from typing import Any, NamedTuple

Region = tuple[slice, ...]


class Piece(NamedTuple):
    """One array that holds a leaf of the state, or a box cut out of one, padded at its ends."""

    # The leaf's place in `jax.tree.leaves` of the logical TrainState.
    leaf: int
    # On any devices. Where this process has none of them, a ShapeDtypeStruct with the sharding.
    array: Any
    # A slice for each of the leaf's first dims. Those that it leaves out are whole.
    region: Region = ()

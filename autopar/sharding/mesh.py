"""Named grids of devices."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import jax
import numpy as np

from autopar.errors import AutoparError, suggest
from autopar.sharding.device_order import arranged
from autopar.sharding.gloo import repair_reduce_scatters
from autopar.sharding.grouped_conv import repair_grouped_convs


class ProcessMesh:
    """A grid of devices with a name for each dim. Its ids index `jax.devices()`.

    Making one needs no devices; `jax_mesh` looks them up.

    >>> ProcessMesh([[0, 1], [2, 3]], dim_names=["dp", "mp"]).shape
    [2, 2]
    """

    def __init__(self, mesh: Any, dim_names: Sequence[str] | None = None) -> None:
        try:
            ids = np.array(mesh)
        except ValueError as error:
            raise AutoparError(f"The rows of mesh {mesh!r} differ in length.") from error
        if ids.ndim == 0 or ids.size == 0 or ids.dtype.kind not in "iu" or ids.min() < 0:
            raise AutoparError(
                f"A mesh is a nested list of device ids, such as [[0, 1], [2, 3]], not {mesh!r}."
            )
        if len(np.unique(ids)) != ids.size:
            raise AutoparError(f"Mesh {ids.tolist()} repeats a device. List each id once.")
        if dim_names is None:
            dim_names = [f"d{axis}" for axis in range(ids.ndim)]
        names = (dim_names,) if isinstance(dim_names, str) else tuple(dim_names)
        distinct = {name for name in names if isinstance(name, str)}
        if not len(names) == len(distinct) == ids.ndim:
            raise AutoparError(
                f"A mesh of shape {list(ids.shape)} needs {ids.ndim} distinct strings as "
                f"dim_names, not {list(names)}."
            )
        self._ids = ids
        self._key = (ids.shape, tuple(ids.ravel().tolist()), names)

    @property
    def shape(self) -> list[int]:
        return list(self._key[0])

    @property
    def process_ids(self) -> list[int]:
        """The ids, flattened in row-major order."""
        return list(self._key[1])

    @property
    def dim_names(self) -> list[str]:
        return list(self._key[2])

    @property
    def ndim(self) -> int:
        return self._ids.ndim

    @cached_property
    def jax_mesh(self) -> jax.sharding.Mesh:
        """The same grid as a `jax.sharding.Mesh` of Auto axes."""
        devices = jax.devices()
        if self._ids.max() >= len(devices):
            raise AutoparError(
                f"{self} names device {self._ids.max()}, but JAX has {_count(len(devices))}. "
                f"Use a smaller mesh. {_MORE_DEVICES}"
            )
        repair_grouped_convs(self.dim_names, self.shape)
        repair_reduce_scatters()  # in case the user joined the processes, and not autopar
        return jax.sharding.Mesh(np.array(devices, dtype=object)[self._ids], self._key[2])

    def get_dim_size(self, dim: str | int) -> int:
        return self.shape[axis_of(self, dim)]

    def get_mesh_with_dim(self, dim_name: str, index: int | None = None) -> "ProcessMesh":
        """This mesh with `dim_name` moved to the front or, given `index`, its slice there."""
        axis = axis_of(self, dim_name)
        ids = np.moveaxis(self._ids, axis, 0)
        name, others = self.dim_names[axis], self.dim_names[:axis] + self.dim_names[axis + 1 :]
        if index is None:
            return ProcessMesh(ids, [name, *others])
        if not -len(ids) <= index < len(ids):
            raise AutoparError(f"Mesh dim {name!r} has size {len(ids)}, so it has no {index=}.")
        return ProcessMesh(ids[index], others) if others else ProcessMesh([ids[index]], [name])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ProcessMesh) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __reduce__(self) -> tuple[Any, ...]:
        # The cached devices can be neither copied nor pickled.
        return ProcessMesh, (self._ids, self.dim_names)

    def __repr__(self) -> str:
        return f"ProcessMesh({self._ids.tolist()}, dim_names={self.dim_names})"


MeshLike = ProcessMesh | jax.sharding.Mesh | Mapping[str, int]

_MORE_DEVICES = (
    "To try more devices on a CPU, call jax.config.update('jax_num_cpu_devices', 8) before "
    "anything else in JAX."
)
_current: ProcessMesh | None = None


def set_mesh(mesh: MeshLike | None) -> None:
    """Set the mesh that calls use when they are given none. `None` clears it."""
    global _current
    _current = None if mesh is None else as_mesh(mesh)


def get_mesh() -> ProcessMesh | None:
    """Return the mesh last given to `set_mesh`."""
    return _current


def axis_of(mesh: ProcessMesh, dim: str | int) -> int:
    """Return the position of a mesh dim that is given by name or by position."""
    if isinstance(dim, int) and -mesh.ndim <= dim < mesh.ndim:
        return dim % mesh.ndim
    if dim not in mesh.dim_names:
        raise AutoparError(
            f"The mesh {describe(mesh)} has no dim {dim!r}. {suggest(str(dim), mesh.dim_names)}"
        )
    return mesh.dim_names.index(str(dim))


def describe(mesh: ProcessMesh) -> str:
    """Such as "dp=4 x mp=2"."""
    return " x ".join(f"{name}={size}" for name, size in zip(mesh.dim_names, mesh.shape))


def as_mesh(mesh: MeshLike) -> ProcessMesh:
    """Return a `ProcessMesh` from any of the forms in which users give a mesh."""
    if isinstance(mesh, ProcessMesh):
        return mesh
    if isinstance(mesh, jax.sharding.Mesh):
        return _from_devices(mesh.devices, mesh.axis_names)
    if isinstance(mesh, Mapping):
        devices = jax.devices()
        return _from_devices(arranged(resolve_sizes(mesh, len(devices)), devices), list(mesh))
    raise AutoparError(
        "A mesh is a ProcessMesh, a jax.sharding.Mesh or sizes such as {'dp': -1, 'mp': 2}, "
        f"not {mesh!r}."
    )


def resolve_sizes(sizes: Mapping[str, int], device_count: int) -> list[int]:
    """Return the sizes, with a -1 replaced by whatever uses all the devices."""
    given = list(sizes.values())
    valid = all(isinstance(size, int | np.integer) and (size > 0 or size == -1) for size in given)
    if not given or not valid or given.count(-1) > 1:
        raise AutoparError(
            f"Mesh sizes are positive integers, of which one may be -1, not {dict(sizes)}."
        )
    fixed = math.prod(size for size in given if size != -1)
    resolved = [device_count // fixed if size == -1 else int(size) for size in given]
    if math.prod(resolved) != device_count:
        need = f"a multiple of {fixed} devices" if -1 in given else _count(fixed)
        raise AutoparError(
            f"The mesh {dict(sizes)} needs {need}, but there are {device_count}. Choose sizes "
            f"whose product is {device_count} (one may be -1), or list some of the devices in a "
            f"ProcessMesh. {_MORE_DEVICES}"
        )
    return resolved


def _from_devices(devices: np.ndarray, names: Sequence[str]) -> ProcessMesh:
    index = {device: position for position, device in enumerate(jax.devices())}
    return ProcessMesh(np.vectorize(index.__getitem__, otypes=[int])(devices), names)


def _count(devices: int) -> str:
    return "1 device" if devices == 1 else f"{devices} devices"

"""Devices that exist only to be compiled for."""

import importlib.util
import math
import os

import jax
import numpy as np

from autopar.errors import AutoparError
from autopar.planner.cluster import Cluster
from autopar.sharding.mesh import ProcessMesh


def mesh_to_compile_for(cluster: Cluster, mesh: ProcessMesh) -> jax.sharding.Mesh:
    """A TPU slice with no TPU behind it, or for a CPU cluster JAX's own devices."""
    if cluster.chip == "cpu":
        return mesh.jax_mesh
    if not cluster.torus_dims or cluster.link_devices < cluster.devices:
        raise AutoparError(
            f"Only one TPU slice can be compiled for without its devices, and this is "
            f"{cluster.name}. Name one, such as 'v5e-256', or go by the estimate."
        )
    if importlib.util.find_spec("libtpu") is None:
        raise AutoparError("The TPU compiler is not installed. Install autopar's tpu extra.")
    # Otherwise libtpu asks a cloud's metadata server which TPU this machine has.
    os.environ["TPU_SKIP_MDS_QUERY"] = "1"
    from jax.experimental import mesh_utils, topologies

    name = f"{cluster.chip}:{'x'.join(map(str, slice_shape(cluster)))}"
    try:
        devices = topologies.get_topology_desc(name, "tpu").devices
    except RuntimeError as error:
        raise AutoparError(f"The TPU compiler refuses the slice {name}: {error}") from None
    used = devices[: math.prod(mesh.shape)]
    grid = mesh_utils.create_device_mesh(mesh.shape, used, allow_split_physical_axes=True)
    return jax.sharding.Mesh(np.asarray(grid), tuple(mesh.dim_names))


def slice_shape(cluster: Cluster) -> list[int]:
    """As near a square or a cube as the count allows, with the longest side last."""
    shape, left = [1] * cluster.torus_dims, cluster.devices
    while left > 1:
        factor = next(f for f in range(2, left + 1) if left % f == 0)
        shape[0], left = shape[0] * factor, left // factor
        shape.sort()
    # A host's chips lie two by two in the first two dims.
    return sorted(shape, key=lambda side: (side == 1, side))

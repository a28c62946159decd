"""Meshes and placements, and their JAX forms."""

import copy
import pickle

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import autopar as ap
from autopar import Partial, Replicate, Shard
from autopar.sharding.mesh import as_mesh

MESH = ap.ProcessMesh([[4, 1, 2], [3, 0, 7]], dim_names=["dp", "mp"])


def test_ids_index_the_devices():
    assert (MESH.shape, MESH.ndim, MESH.dim_names) == ([2, 3], 2, ["dp", "mp"])
    assert MESH.process_ids == [4, 1, 2, 3, 0, 7]
    assert [device.id for device in MESH.jax_mesh.devices.flat] == MESH.process_ids
    assert MESH.jax_mesh.axis_types == (jax.sharding.AxisType.Auto,) * 2
    assert (MESH.get_dim_size("mp"), MESH.get_dim_size(0)) == (3, 2)
    assert ap.ProcessMesh([[0], [1]]).dim_names == ["d0", "d1"]


def test_slices():
    assert MESH.get_mesh_with_dim("dp", 1) == ap.ProcessMesh([3, 0, 7], ["mp"])
    assert MESH.get_mesh_with_dim("mp", -1) == ap.ProcessMesh([2, 7], ["dp"])
    assert MESH.get_mesh_with_dim("mp") == ap.ProcessMesh([[4, 3], [1, 0], [2, 7]], ["mp", "dp"])


def test_a_mesh_is_a_value():
    assert MESH.jax_mesh is not None
    assert len({MESH, copy.deepcopy(MESH), pickle.loads(pickle.dumps(MESH))}) == 1
    assert ap.ProcessMesh([[4, 1, 2], [3, 0, 7]], ["dp", "pp"]) != MESH
    assert eval(repr(MESH), vars(ap)) == MESH


def test_the_forms_of_a_mesh():
    assert as_mesh(MESH.jax_mesh) == MESH
    assert as_mesh(jax.make_mesh((2, 4), ("dp", "mp"))) == as_mesh({"dp": -1, "mp": 4})
    assert as_mesh({"dp": -1, "mp": 4}).shape == [2, 4]


def test_the_default_mesh():
    assert ap.get_mesh() is None
    ap.set_mesh(MESH.jax_mesh)
    try:
        assert ap.get_mesh() == MESH
    finally:
        ap.set_mesh(None)
    assert ap.get_mesh() is None


@pytest.mark.parametrize(
    ("placements", "spec"),
    [
        ([Replicate(), Replicate()], P(None, None)),
        ([Shard(1), Shard(0)], P("mp", "dp")),
        ([Shard(0), Shard(0)], P(("dp", "mp"), None)),
        ([Shard(1, shard_order=1), Shard(1, shard_order=0)], P(None, ("mp", "dp"))),
    ],
)
def test_placements_and_named_shardings_convert_both_ways(placements, spec):
    sharding = NamedSharding(MESH.jax_mesh, spec)
    assert ap.to_named_sharding(MESH, placements, 2) == sharding
    assert ap.placements_of(jax.device_put(np.zeros((6, 6)), sharding)) == placements


def test_a_negative_dim_counts_from_the_end():
    assert ap.to_named_sharding(MESH, [Shard(-1), Replicate()], 3).spec == P(None, None, "dp")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ap.ProcessMesh([[0, 1], [2]]), "differ in length"),
        (lambda: ap.ProcessMesh([0, 0]), "repeats a device"),
        (lambda: ap.ProcessMesh([-1, 0]), "nested list of device ids"),
        (lambda: ap.ProcessMesh([]), "nested list of device ids"),
        (lambda: ap.ProcessMesh([[0, 1]], ["dp", "dp"]), "2 distinct strings"),
        (lambda: ap.ProcessMesh([0, 8]).jax_mesh, "names device 8, but JAX has 8 devices"),
        (lambda: MESH.get_dim_size("mpp"), "Did you mean 'mp'"),
        (lambda: MESH.get_mesh_with_dim("dp", 2), "has size 2"),
        (lambda: as_mesh({"dp": 3, "mp": -1}), "a multiple of 3 devices, but there are 8"),
        (lambda: as_mesh({"dp": -1, "mp": -1}), "one may be -1"),
        (lambda: as_mesh([0, 1]), "A mesh is a ProcessMesh"),
        (lambda: Shard("dp"), "tensor dim"),
        (lambda: Partial("prod"), "sum, avg, max, min"),
        (lambda: ap.to_named_sharding(MESH, [Shard(0)], 2), "list of 2 placements"),
        (lambda: ap.to_named_sharding(MESH, [Shard(2), Replicate()], 2), "2 dims does not have"),
        (lambda: ap.to_named_sharding(MESH, [Replicate, Shard(0)], 2), "is no placement"),
        (lambda: ap.to_named_sharding(MESH, [Partial(), Shard(0)], 2), "cannot hold the Partial"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ap.AutoparError, match=message):
        call()

"""From a model, an optimizer and a loss to a Trainer."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from autopar.errors import AutoparError
from autopar.frontends.base import Frontend
from autopar.sharding.dispatch import no_ambient_mesh
from autopar.sharding.mesh import MeshLike, ProcessMesh, as_mesh, get_mesh
from autopar.training.batches import inspect_batch
from autopar.training.config import Config, DpConfig, parse_config
from autopar.training.objective import call_loss
from autopar.training.programs import Programs
from autopar.training.state import LossScale, TrainState
from autopar.training.trainer import Trainer
from autopar.training.update import INITIAL_LOSS_SCALE


def parallelize(
    model: Any,
    optimizer: Any,
    loss_fn: Callable[..., Any] | None = None,
    example_batch: Any = None,
    *,
    mesh: MeshLike | None = None,
    config: Mapping[str, Any] | None = None,
    variables: Any = None,
    seed: int = 0,
) -> Trainer:
    """Train an unmodified Flax model on many devices.

    Args:
        model: an NNX module, a function of no arguments that builds one, or a Linen module. It is
            never changed. The last two are born sharded.
        optimizer: any Optax optimizer.
        loss_fn: `loss_fn(model, batch)` returns a scalar, or `(scalar, aux)`. If it has a `train`
            keyword, that receives True or False.
        example_batch: a pytree of arrays or `jax.ShapeDtypeStruct`s, with examples on dim 0.
        mesh: a `ProcessMesh`, a `jax.sharding.Mesh` or sizes such as `{"dp": -1, "mp": 2}`. It
            defaults to `ap.get_mesh()`, and then to all devices.
        config: how to split the work. The manual lists its keys.
        variables: a Linen module's variables. Without them it is initialised from `seed`.
        seed: of every random stream.
    """
    settings = parse_config(config)
    if loss_fn is not None and not callable(loss_fn):
        raise AutoparError(f"loss_fn must be a function of (model, batch), not {loss_fn!r:.80}.")
    example = None
    if example_batch is not None:
        example = inspect_batch(example_batch, allow_abstract=True)[1]
    with no_ambient_mesh():
        process_mesh, settings = _resolve_mesh(mesh, settings)
        process_mesh.jax_mesh  # noqa: B018 - refuses a mesh that does not fit the devices
        frontend = make_frontend(model, variables, loss_fn, example_batch, seed)
        programs = Programs(frontend, optimizer, loss_fn, example, process_mesh, settings)
        return Trainer(programs, example, partial(_initial_state, programs, seed))


def make_frontend(
    model: Any, variables: Any, loss_fn: Callable[..., Any] | None, example_batch: Any, seed: int
) -> Frontend:
    from autopar.frontends.detection import frontend_for  # Flax is slow to import

    def concrete(leaf: Any) -> Any:
        is_host_data = not isinstance(leaf, jax.ShapeDtypeStruct | jax.Array)
        return jnp.asarray(leaf) if is_host_data else _on_host(leaf)

    def run_example(bound: Any) -> Any:
        assert loss_fn is not None
        return call_loss(loss_fn, bound, jax.tree.map(concrete, example_batch), train=True)

    has_example = loss_fn is not None and example_batch is not None
    return frontend_for(model, variables, run_example if has_example else None, seed)


def _on_host(leaf: Any) -> jax.Array:
    """An example's values where this process has them all, and otherwise zeros."""
    if isinstance(leaf, jax.Array) and leaf.is_fully_addressable:
        return jnp.asarray(jax.device_get(leaf))
    return jnp.zeros(leaf.shape, leaf.dtype)


def _resolve_mesh(mesh: MeshLike | None, config: Config) -> tuple[ProcessMesh, Config]:
    given = get_mesh() if mesh is None else as_mesh(mesh)
    if not config.is_manual:
        devices = given.process_ids if given else as_mesh({"dp": -1}).process_ids
        level_3 = config.model_copy(update={"dp_config": DpConfig(sharding_level=3)})
        return ProcessMesh(devices, ["dp"]), level_3
    if given is not None:
        return given, config
    sections = [section for section in (config.dp_config, *config.style_sections) if section]
    names = list(dict.fromkeys(section.mesh_dim for section in sections))
    if len(names) > 1:
        sizes = {name: 2 if index else -1 for index, name in enumerate(names)}
        raise AutoparError(
            f"This config uses the mesh dims {names}, so say how to share the devices among them, "
            f"as in mesh={sizes}."
        )
    return as_mesh({names[0]: -1}), config


def _initial_state(programs: Programs, seed: int) -> list[jax.Array]:
    frontend, storage = programs.frontend, programs.storage

    def make(existing: Any) -> TrainState:
        params, mutables = frontend.initialize() if existing is None else existing
        loss_scale = storage.shapes.loss_scale and LossScale(INITIAL_LOSS_SCALE, 0)
        rng = jax.random.key_data(jax.random.key(seed))
        return TrainState(
            0, params, mutables, programs.update.optimizer.init(params), rng, loss_scale
        )

    existing, frontend.existing = frontend.existing, None
    if existing is not None:
        if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(existing)):
            raise AutoparError(
                "The model holds shapes in place of weights. Pass the function that builds it, and "
                "it will be born sharded."
            )
        existing = storage.part(lambda state: (state.params, state.mutables)).spread(existing)
    return storage.create(make, existing)

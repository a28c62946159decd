"""Everything that depends on the JAX version or on JAX's private modules."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
from jax.extend import core

# Seen in 0.10.2, and gone in 0.12.1.
MISCOUNTS_GROUPED_CONVS = jax.__version_info__ < (0, 12, 1)


def open_jaxpr(jaxpr: Any) -> tuple[core.Jaxpr, list[Any]]:
    """A jaxpr and its constants, whether or not this JAX has a separate closed form."""
    return getattr(jaxpr, "jaxpr", jaxpr), list(getattr(jaxpr, "consts", ()))


def scan_arity(params: Mapping[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    consts, carry, _ = params["ft_in"].unpack()
    return len(consts), len(carry)


def is_staging() -> bool:
    """Whether ops are recorded to run later, as under jit, or run at once, as under grad alone."""
    from jax._src.core import EvalTrace, trace_ctx
    from jax._src.interpreters.partial_eval import DynamicJaxprTrace

    trace = trace_ctx.trace
    while hasattr(trace, "parent_trace") and not isinstance(trace, DynamicJaxprTrace):
        trace = trace.parent_trace
    return not isinstance(trace, EvalTrace)


def tracing_options() -> Any:
    """The settings for which jit traces again, such as the default precision of dots."""
    from jax._src import config

    return config.trace_context()


def distributed_client() -> Any:
    """The client of `jax.distributed`, which has its key-value store."""
    from jax._src import distributed

    return distributed.global_state.client


def no_source_locations() -> Any:
    """A context, local to the thread, in which lowered programs do not depend on the caller."""
    from jax._src import config

    return config.traceback_in_locations_limit(0)


def on_tpu_host() -> bool:
    """Whether this host has TPU chips and libtpu. Asks no metadata server."""
    from jax._src import cloud_tpu_init

    return cloud_tpu_init.running_in_cloud_tpu_vm


def pin_cpu_backend(hostname: str, devices: int, on_start: Any) -> None:
    """Gives the CPU backend, whenever it starts, this many devices and this address for Gloo."""
    from jax._src import xla_bridge
    from jax._src.lib import _jax

    def make_client() -> Any:
        on_start()
        # jax.config.update would wait for the lock under which backends start.
        xla_bridge.num_cpu_devices.set_global(devices)
        gloo = _jax.make_gloo_tcp_collectives(distributed_client(), hostname=hostname)
        return xla_bridge.make_cpu_client(gloo)

    xla_bridge.register_backend_factory("cpu", make_client, priority=0, fail_quietly=False)


def wrap_lowering(primitive: Any, wrapper: Callable[..., Any]) -> None:
    """Lower a primitive by `wrapper(stock_rule, ctx, *args, **params)`, on every platform."""
    from jax._src.interpreters import mlir

    for platform, rules in [(None, mlir._lowerings), *mlir._platform_specific_lowerings.items()]:
        if primitive in rules:
            mlir.register_lowering(primitive, partial(wrapper, rules[primitive].rule), platform)


def lowering_device_count(ctx: Any) -> int:
    """On how many devices the module that a lowering rule is adding to will run."""
    return getattr(ctx.module_context.axis_context, "num_devices", 1)

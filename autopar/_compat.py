"""Everything that depends on the versions or the private modules of JAX and Tokamax."""

import importlib.metadata
import inspect
import logging
import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

import jax
from jax.extend import backend, core

# Seen in 0.10.2, and gone in 0.12.1.
MISCOUNTS_GROUPED_CONVS = jax.__version_info__ < (0, 12, 1)
# Likewise. XLA's CPU compiler folds a transpose into a bfloat16 dot, and then cannot run it.
MISFOLDS_BFLOAT16_DOTS = jax.__version_info__ < (0, 12, 1)

# JAX's own names for the primitives that call a jaxpr, each with the parameter that holds it.
PLAIN_CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr", "eval_jaxpr": "call_jaxpr"}
CUSTOM_JVP = "custom_jvp_call"
CUSTOM_DERIVATIVES = {CUSTOM_JVP: "call_jaxpr", "custom_vjp_call": "call_jaxpr"}
REMAT = "remat2"
# The calls that a differentiable Program keeps closed.
AUTODIFF_CALLS = {REMAT: "jaxpr", **CUSTOM_DERIVATIVES}
# The scope in which `jax.checkpoint` runs its second pass.
REMAT_SCOPE = "rematted_computation"

# Inside `shard_map`, these primitives insist on JAX's record of which values vary over devices.
# Each is given here as a function that does the same without that record.
UNCHECKED_COLLECTIVES: dict[str, Callable[..., Any]] = {
    "pvary": lambda *xs, **_: xs,
    "psum_invariant": lambda *xs, axes, **_: jax.lax.psum(xs, axes),
    "all_gather_invariant": lambda *xs, axis_name, all_gather_dimension, tiled, **_: (
        jax.lax.all_gather(xs, axis_name, axis=all_gather_dimension, tiled=tiled)
    ),
}


def open_jaxpr(jaxpr: Any) -> tuple[core.Jaxpr, list[Any]]:
    """Return a jaxpr and its constants, whether or not this JAX has a separate closed form."""
    return getattr(jaxpr, "jaxpr", jaxpr), list(getattr(jaxpr, "consts", ()))


def scan_arity(params: Mapping[str, Any]) -> tuple[int, int]:
    """Return how many of a scan's operands are constants, and how many are carried."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    consts, carry, _ = params["ft_in"].unpack()
    return len(consts), len(carry)


def while_arity(params: Mapping[str, Any]) -> tuple[int, int]:
    """Return where the constants of a while loop's body start among its operands, and where they
    end.
    """
    return params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]


def is_defined_by_jax(jaxpr: Any) -> bool:
    """Return whether this is the trace of one of JAX's own functions, such as `jnp.where`."""
    return f"{jax.__path__[0]}/" in (open_jaxpr(jaxpr)[0].debug_info.func_src_info or "")


def jvp_rule_source(params: Mapping[str, Any]) -> tuple[str, str]:
    """Return the name and the file of a `custom_jvp` op's rule."""
    rule = params["jvp_jaxpr_fun"].debug_info
    return rule.func_name, rule.func_filename


def has_effects(eqn: Any) -> bool:
    # Naming a mesh axis inside shard_map counts as an effect, but nothing observes it.
    return any(type(effect).__name__ != "NamedAxisEffect" for effect in eqn.effects)


@cache
def memory_copy(space: Any) -> tuple[core.Primitive, dict[str, Any]]:
    """Return the primitive and the parameters of a `device_put` to the host's or the device's
    memory.
    """
    (eqn,) = jax.make_jaxpr(lambda x: jax.device_put(x, space))(0.0).eqns
    return eqn.primitive, eqn.params


def is_staging() -> bool:
    """Return whether ops are recorded to run later, as under jit, or run at once, as under grad
    alone.
    """
    from jax._src.core import EvalTrace, trace_ctx
    from jax._src.interpreters.partial_eval import DynamicJaxprTrace

    trace = trace_ctx.trace
    while hasattr(trace, "parent_trace") and not isinstance(trace, DynamicJaxprTrace):
        trace = trace.parent_trace
    return not isinstance(trace, EvalTrace)


def tracing_options() -> Any:
    """Return the settings for which jit traces again, such as the default precision of dots."""
    from jax._src import config

    return config.trace_context()


def distributed_client() -> Any:
    """Return the client of `jax.distributed`, which has its key-value store."""
    from jax._src import distributed

    return distributed.global_state.client


def no_source_locations() -> Any:
    """Return a thread-local context in which lowered programs do not depend on the caller."""
    from jax._src import config

    return config.traceback_in_locations_limit(0)


def on_tpu_host() -> bool:
    """Return whether this host has TPU chips and libtpu. Asks no metadata server."""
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


def before_backends_start(call: Callable[[], None]) -> None:
    """Runs `call` once, when something first needs JAX's devices. An error goes to that caller."""
    from jax._src import xla_bridge

    start, lock = xla_bridge.backends, threading.Lock()

    def backends() -> Any:
        with lock:
            if xla_bridge.backends is backends:
                call()
                xla_bridge.backends = start
        return start()

    xla_bridge.backends = backends


def wrap_lowering(primitive: Any, wrapper: Callable[..., Any]) -> None:
    """Lower a primitive by `wrapper(stock_rule, ctx, *args, **params)`, on every platform."""
    from jax._src.interpreters import mlir

    for platform, rules in [(None, mlir._lowerings), *mlir._platform_specific_lowerings.items()]:
        if primitive in rules:
            mlir.register_lowering(primitive, partial(wrapper, rules[primitive].rule), platform)


def lower_untyped(fn: Callable[..., Any], ctx: Any, *args: Any) -> Any:
    """Lower an op in a `shard_map` as `fn`, with no record of which values vary over devices."""
    from jax._src import config
    from jax.interpreters import mlir

    def untyped(avals: Sequence[Any]) -> list[Any]:
        return [jax.core.ShapedArray(aval.shape, aval.dtype) for aval in avals]

    plain = ctx.replace(avals_in=untyped(ctx.avals_in), avals_out=untyped(ctx.avals_out))
    with config._check_vma(False):
        return mlir.lower_fun(fn, multiple_results=False)(plain, *args)


def reduce_scatter_primitives() -> dict[core.Primitive, Callable[..., Any]]:
    """Return those that this JAX has, each with the reduction that it does."""
    from jax._src.lax import parallel

    reductions = {
        "reduce_scatter_p": jax.lax.reduce_sum,
        "unreduced_reduce_scatter_p": jax.lax.reduce_sum,
        "pmax_scatter_p": jax.lax.reduce_max,
        "pmin_scatter_p": jax.lax.reduce_min,
    }
    return {getattr(parallel, p): fn for p, fn in reductions.items() if hasattr(parallel, p)}


def lowering_device_count(ctx: Any) -> int:
    """Return on how many devices the module that a lowering rule is adding to will run."""
    return getattr(ctx.module_context.axis_context, "num_devices", 1)


def lowering_meshes(ctx: Any) -> set[tuple[tuple[str, int], ...]]:
    """Return the mesh dims of an op's operands, and of its module's arguments and results."""
    meshes = {aval.sharding.mesh.shape_tuple for aval in ctx.avals_in}
    for function in ctx.module_context.module.body.operations:
        for side in filter(function.attributes.__contains__, ("arg_attrs", "res_attrs")):
            for text in re.findall(r"mesh<\[(.*?)\]", str(function.attributes[side])):
                meshes.add(tuple((name, int(n)) for name, n in re.findall(r'"(.*?)"=(\d+)', text)))
    return meshes - {()}


def shardy_rule_of(params: Mapping[str, Any]) -> Any:
    """Return the `SdyShardingRule` of a `custom_partitioning` op, as its lowering finds it, or
    None.
    """
    from jax._src.custom_partitioning_sharding_rule import str_to_sdy_sharding_rule
    from jax._src.interpreters import mlir
    from jax._src.lib.mlir import ir

    rule, call = params["sharding_rule"], params["call"]
    if not callable(rule):
        return rule
    with mlir.make_ir_context(), ir.Location.unknown():
        operands, results = (
            [ir.RankedTensorType.get(a.shape, mlir.dtype_to_ir_type(a.dtype)) for a in avals]
            for avals in (call.in_avals, call.out_avals)
        )
        rule = rule(*params["static_args"], jax.sharding.AbstractMesh((), ()), operands, results)
    rule, options = rule if isinstance(rule, list | tuple) else (rule, {})
    return str_to_sdy_sharding_rule(rule, **options) if isinstance(rule, str) else rule


def bind_cudnn_attention(
    qkv: Sequence[Any],
    bias: Any,
    saved: Sequence[Any],
    *,
    scale: float,
    causal: bool,
    window: int | None,
    bias_gradient: bool = False,
    lengths: Sequence[Any] = (),
    offsets: Sequence[Any] = (),
) -> list[Any]:
    """Run cuDNN's forward kernel, or with `saved` (log-sum-exp, output, cotangent) its backward.

    JAX's public function hides the two behind a `custom_vjp`, and a ring must call them apart.
    `lengths` count the queries and the keys of each row, or with `offsets` those of each document.
    The offsets are cuDNN's own: in elements, from the start of the batch.
    """
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    unused, masks = jax.numpy.zeros(0, qkv[0].dtype), cudnn.MaskType
    if lengths and not offsets:
        mask_type = masks.PADDING_CAUSAL if causal else masks.PADDING
    else:
        mask_type = masks.CAUSAL if causal else masks.NO_MASK
    params = {
        "scale": scale,
        "seed": 0,
        "dropout_rate": 0.0,
        "variadic_args": (bias is not None, bias_gradient),
        "mask_type": mask_type,
        "layout": cudnn.AttentionLayout.BTNH.value,
        "sliding_window_length": window,
    }
    if "score_mod" in inspect.signature(cudnn.dot_product_attention).parameters:
        params |= {"score_mod_name": None, "score_mod_jaxpr": None}
    optional = [*lengths, *offsets, *[unused] * 6][:6]
    operands = [*qkv, unused if bias is None else bias, *optional, *saved]
    if saved:
        return cudnn._dot_product_attention_bwd_p.bind(*operands, **params)
    return cudnn._dot_product_attention_fwd_p.bind(*operands, is_training=True, **params)


def splash_gradients(
    kernel: Any, qkv: Sequence[Any], segments: Any, saved: Sequence[Any]
) -> Sequence[Any]:
    """Return the gradients of q, k and v, from `saved` (log-sum-exp, output, cotangent)."""
    from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_kernel as splash

    logsumexp, out, cotangent = saved
    masks = kernel.dq_mask_info, kernel.dkv_mask_info
    residuals: Any = (*qkv, segments, None, out, logsumexp, *masks)
    return splash._splash_attention_bwd(**kernel.kwargs, res=residuals, do=cotangent)[3:6]


@cache
def _tokamax_version() -> tuple[int, ...]:
    """Importing Tokamax takes seconds, so a plan reads only its metadata."""
    try:
        return tuple(map(int, re.findall(r"\d+", importlib.metadata.version("tokamax"))[:3]))
    except importlib.metadata.PackageNotFoundError:
        return ()


def has_tokamax() -> bool:
    return _tokamax_version() >= (0, 0, 12)


def has_tokamax_attention(compute_capability: int) -> bool:
    """Return whether Tokamax's Mosaic kernels cover this chip. Its Triton ones are deprecated."""
    is_covered_ampere = compute_capability == 80 and _tokamax_version() >= (0, 0, 18)
    return has_tokamax() and (90 <= compute_capability < 110 or is_covered_ampere)


class _AbsentGpu(NamedTuple):
    """All that Tokamax asks of a device."""

    compute_capability: str
    device_kind: str
    core_count: int
    platform: str = "gpu"


_ABSENT_GPUS = {
    8: ("NVIDIA A100-SXM4-80GB", 108),
    9: ("NVIDIA H100 80GB HBM3", 132),
    10: ("NVIDIA B200", 148),
}
_tokamax_lock = threading.RLock()


@contextmanager
def tokamax_for(compute_capability: int) -> Iterator[None]:
    """Tokamax's ops that are traced inside pick their kernels for this chip, such as 90."""
    from absl import flags

    # Tokamax 0.0.12 would parse the program's own command line as absl's flags.
    flags.FLAGS.mark_as_parsed()
    major, minor = divmod(compute_capability, 10)
    log = logging.getLogger("absl")

    def is_no_cache_miss(record: logging.LogRecord) -> bool:
        return "Autotuning cache miss" not in str(record.msg)

    with _tokamax_lock:
        ask = backend.get_default_device
        if getattr(ask(), "compute_capability", None) != f"{major}.{minor}":
            absent = _AbsentGpu(f"{major}.{minor}", *_ABSENT_GPUS[major])
            backend.get_default_device = lambda: absent
        log.addFilter(is_no_cache_miss)
        try:
            yield
        finally:
            backend.get_default_device = ask
            log.removeFilter(is_no_cache_miss)


def tokamax_attention(
    qkv: Sequence[Any],
    mask: Mapping[str, Any],
    saved: Sequence[Any],
    *,
    scale: float,
    cap: float | None,
    compute_capability: int,
) -> list[Any]:
    """Run Tokamax's forward kernel, or with `saved` (log-sum-exp, output, cotangent) its backward.

    `mask` has the fields of its `Mask`. Its public function takes no ranges, and gives no
    log-sum-exp.
    """
    from tokamax._src.ops.attention import api, base

    kernel: Any = api.IMPLEMENTATIONS["mosaic_gpu"]
    presets = jax.lax.DotAlgorithmPreset
    options = {
        "mask": base.Mask(**mask),
        "logits_scale": scale,
        "logits_soft_cap": cap,
        "precision": presets.F16_F16_F32 if qkv[0].dtype == "float16" else presets.BF16_BF16_F32,
    }
    with tokamax_for(compute_capability):
        if not saved:
            out, (peak, total) = kernel(*qkv, return_residuals=True, **options)
            return [out, peak + jax.numpy.log(total)]
        residuals = saved[0], jax.numpy.ones_like(saved[0])
        grads = kernel.vjp(residuals, *saved[1:], *qkv, **kernel.bind(*qkv, **options).kwargs)
    return [grads[name] for name in "qkv"]


def tokamax_ragged_kernels() -> Mapping[str, Any]:
    """Return Tokamax's grouped products by name, such as "mosaic_gpu"."""
    from tokamax._src.ops.ragged_dot.api import IMPLEMENTATIONS

    return IMPLEMENTATIONS


def tokamax_ragged_dot(name: str, config: Mapping[str, Any]) -> Callable[..., Any]:
    """Return one of them, with those settings of `config` that this Tokamax has."""
    from tokamax._src.ops.ragged_dot.pallas_mosaic_gpu_common import GroupInfo

    op = tokamax_ragged_kernels()[name]
    known = op.config_cls.__dataclass_fields__
    op = op.replace(config=op.config_cls(**{k: v for k, v in config.items() if k in known}))
    if _tokamax_version() > (0, 0, 12):
        return op

    def run(*args: Any, **kwargs: Any) -> Any:
        with _tokamax_lock:
            stock, GroupInfo.create = vars(GroupInfo)["create"], classmethod(_tiles_of_groups)
            try:
                return op(*args, **kwargs)
            finally:
                GroupInfo.create = stock

    return run


def _tiles_of_groups(group_info: Any, sizes: Any, tile: int, count: int) -> Any:
    """Return Tokamax's list of which group has which rows of which tile, padded to `count`.

    Version 0.0.12 unrolls a loop over the groups, on which XLA then spends minutes for a step.
    """
    jnp = jax.numpy
    ends = jnp.cumsum(sizes)
    starts = ends - sizes
    tiles = jnp.where(sizes > 0, (ends - 1) // tile - starts // tile + 1, 0)
    tasks, stops = jnp.arange(count, dtype=sizes.dtype), jnp.cumsum(tiles)
    group = jnp.searchsorted(stops[:-1], tasks, "right", method="compare_all")
    block = (starts // tile - stops + tiles)[group] + tasks
    first = jnp.maximum(starts[group], block * tile)
    last = jnp.minimum(ends[group], (block + 1) * tile)
    size = jnp.where(tasks < stops[-1], last - first, 0)
    return group_info(group, block, block * tile, first, last, first - block * tile, size)

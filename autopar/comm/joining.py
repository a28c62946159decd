"""Joins this process to the others through `jax.distributed`, and sets up its backend for that.

Its place in the job comes from `autopar launch`, as a `RankSpec`, or from another launcher's
variables.
"""

import atexit
import contextlib
import math
import os
import signal
import sys
import threading
from dataclasses import dataclass

import jax

from autopar import _compat
from autopar.comm.device_assignment import inherited_cpu_devices
from autopar.comm.rendezvous import Rendezvous, Request, mark_left
from autopar.comm.schedulers import Scheduled, detect_scheduler, is_loopback, own_gpus
from autopar.comm.stores import ServiceStore
from autopar.comm.world import DEFAULT_TIMEOUT
from autopar.costs.device_memory import defer_to_users_pool, raise_gpu_pool
from autopar.errors import AutoparError
from autopar.sharding.gloo import repair_reduce_scatters

# JAX's own watchdogs abort every rank and name none, so they get longer than our deadline.
_WATCHDOG_MARGIN_SECONDS = 120
# Ranks import a script's libraries at different speeds, however short the deadline is.
_LEAST_START_SECONDS = 60


@dataclass(frozen=True)
class RankSpec:
    """What the launcher tells a rank: its number, where to join, and its devices."""

    rank: int
    size: int
    coordinator: str
    bind_address: str
    own_host: str
    cpu_devices: int
    gpu_ids: list[int] | None
    timeout: float


def job_timeout() -> float:
    """Return the launcher's deadline, in seconds."""
    return float(os.environ.get("AUTOPAR_TIMEOUT", DEFAULT_TIMEOUT))


def shared_store() -> ServiceStore | None:
    return ServiceStore(_compat.distributed_client()) if jax.distributed.is_initialized() else None


def join_launched(spec: RankSpec) -> None:
    """Joins at the given addresses. Starts no backend, so the script can still configure JAX."""
    _set_up_cpu_backend(spec.own_host, spec.cpu_devices, spec.timeout)
    if spec.gpu_ids is None:
        _drop_source_locations()
        _use_batch_scheduling()
    _initialize(
        spec.timeout,
        coordinator_address=spec.coordinator,
        coordinator_bind_address=spec.bind_address,
        num_processes=spec.size,
        process_id=spec.rank,
        local_device_ids=spec.gpu_ids,
        cluster_detection_method="deactivate",
    )
    raise_gpu_pool()

    def before_backends_start() -> None:
        defer_to_users_pool()
        # A starting backend waits for the others' for 2 minutes, which no option changes on GPUs.
        # So the ranks first meet under our deadline.
        call, seconds = "Starting JAX's devices", max(spec.timeout, _LEAST_START_SECONDS)
        request = Request("start", tuple(range(spec.size)), call, "start", seconds)
        if store := shared_store():
            Rendezvous(store, spec.rank, request, 0, lambda: False).agree()

    _compat.before_backends_start(before_backends_start)


def join_cluster(timeout: float) -> None:
    """Joins the others if a scheduler started this process as one of several."""
    if not jax.distributed.is_initialized() and (found := detect_scheduler()):
        try:
            _join_scheduled(found, timeout)
        except (RuntimeError, ValueError) as error:
            raise AutoparError(
                f"This process runs under {found.name}, but JAX could not join it to the others: "
                f"{error} Call comm.init_parallel_env() before anything else uses JAX, or start "
                "the job with `autopar launch --nnodes`. To run it alone, set JAX_NUM_PROCESSES=1."
            ) from error
    repair_reduce_scatters()
    if jax.distributed.is_initialized() and "AUTOPAR_RANK" not in os.environ:
        atexit.register(_leave_cluster)


def _join_scheduled(found: Scheduled, timeout: float) -> None:
    if found.size is None:
        _initialize(timeout)
        return
    address, options = found.coordinator, {}
    if address is not None and is_loopback(host := address.rpartition(":")[0].strip("[]")):
        # The job is on this host, so no other host needs to reach it.
        options["coordinator_bind_address"] = address
        devices = jax.config.values["jax_num_cpu_devices"]
        _set_up_cpu_backend(host, devices if devices > 0 else inherited_cpu_devices() or 1, timeout)
    _initialize(
        timeout,
        coordinator_address=address,
        num_processes=found.size,
        process_id=found.rank,
        local_device_ids=None if os.environ.get("JAX_LOCAL_DEVICE_IDS") else own_gpus(found),
        cluster_detection_method="deactivate" if address else found.jax_method,
        **options,
    )
    if jax.default_backend() == "cpu":
        _drop_source_locations()


def _set_up_cpu_backend(host: str, devices: int, timeout: float) -> None:
    """Set it up in case it starts, which it does not under JAX_PLATFORMS=cuda or tpu."""

    def limit_collectives() -> None:
        # Done as the backend starts, since a script may have replaced XLA_FLAGS by then.
        flag = f"--xla_cpu_collective_timeout_seconds={math.ceil(timeout)}"
        os.environ["XLA_FLAGS"] = f"{flag} {os.environ.get('XLA_FLAGS', '')}"

    _compat.pin_cpu_backend(host, devices, limit_collectives)


def _drop_source_locations() -> None:
    """Gloo pairs programs by their text, and hangs if ranks call a jit from different lines."""
    jax.config.update("jax_traceback_in_locations_limit", 0)


def _use_batch_scheduling() -> None:
    """Set it for this thread and those that it starts, unless the user chose a policy.

    On busy cores, each Gloo collective otherwise loses milliseconds to the scheduler.
    """
    if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
        with contextlib.suppress(OSError):  # some sandboxes have only the one policy
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _initialize(timeout: float, **addresses: object) -> None:
    seconds = math.ceil(timeout) + _WATCHDOG_MARGIN_SECONDS
    handler = signal.getsignal(signal.SIGTERM)
    jax.distributed.initialize(
        initialization_timeout=seconds,
        heartbeat_timeout_seconds=seconds,
        shutdown_timeout_seconds=seconds,
        **addresses,  # type: ignore[arg-type]
    )
    repair_reduce_scatters()
    # JAX now swallows SIGTERM. A script should meet it as it does in one process.
    if handler is not None and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)


def _leave_cluster() -> None:
    """Ends a rank that no launcher watches."""
    if store := shared_store():
        mark_left(store, jax.process_index())
    if hasattr(sys, "last_value") and not hasattr(sys, "ps1"):
        # An exception ends this rank. JAX would wait for the others, and the scheduler not see it.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)

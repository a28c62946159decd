"""A caller's value on its way to the rank's device and back."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from autopar.errors import AutoparError


@dataclass(frozen=True)
class Operand:
    array: jax.Array
    # With x64 off, JAX would cut a 64-bit result at its next use, so that goes back as NumPy.
    as_numpy: bool

    @classmethod
    def of(cls, call: str, x: Any, device: jax.Device, *, copy: bool) -> "Operand":
        """Puts `x` on `device`. With `copy`, the caller may change or donate `x` afterwards."""
        if isinstance(x, jax.core.Tracer):
            raise AutoparError(
                f"comm.{call} is eager, but got a traced value. Call it outside jit, grad and "
                "vmap, or use jax.lax's collectives under shard_map."
            )
        if not isinstance(x, jax.Array):
            x = _numpy(call, x, copy)
        elif not x.is_fully_addressable:
            if not x.is_fully_replicated:
                raise AutoparError(
                    f"comm.{call} takes a rank's own array, but this one is split over several "
                    "processes. Use ap.unshard or ap.reshard on it."
                )
            x = x.addressable_data(0)
        if not (jnp.issubdtype(x.dtype, jnp.number) or x.dtype == np.bool_):
            raise AutoparError(
                f"comm.{call} takes one array of numbers or bools, not of {x.dtype}. Map it over a "
                "pytree with jax.tree.map; for a random key, pass jax.random.key_data(key)."
            )
        as_numpy = jax.dtypes.canonicalize_dtype(x.dtype) != x.dtype
        with jax.enable_x64(True):
            return cls(jax.device_put(x, device, may_alias=False if copy else None), as_numpy)

    def piece(self) -> jax.Array:
        """The array, with a dim 0 to join the ranks along."""
        return _reshaped(self.array, self.array.shape or (1,))

    def present(self, result: jax.Array, shape: tuple[int, ...] | None = None) -> Any:
        """A result as the caller gets it."""
        result = result if shape is None else _reshaped(result, shape)
        return np.array(result) if self.as_numpy else result

    def __str__(self) -> str:
        return f"{self.array.dtype}{list(self.array.shape)}"


def _numpy(call: str, x: Any, copy: bool) -> np.ndarray:
    try:
        array = np.array(x, copy=copy or None)
    except (TypeError, ValueError) as error:
        raise AutoparError(f"comm.{call} takes one array. NumPy refused this: {error}") from error
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _reshaped(array: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    if array.shape == shape:
        return array
    with jax.enable_x64(True):
        return array.reshape(shape)

"""Everything that depends on the JAX version or on JAX's private modules."""

from collections.abc import Mapping
from typing import Any

from jax.extend import core


def open_jaxpr(jaxpr: Any) -> tuple[core.Jaxpr, list[Any]]:
    """A jaxpr and its constants, whether or not this JAX has a separate closed form."""
    return getattr(jaxpr, "jaxpr", jaxpr), list(getattr(jaxpr, "consts", ()))


def scan_arity(params: Mapping[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    consts, carry, _ = params["ft_in"].unpack()
    return len(consts), len(carry)

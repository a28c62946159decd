"""Choosing the frontend for what the user passed as a model."""

import inspect
from collections.abc import Callable
from typing import Any

from flax import linen, nnx

from autopar.errors import AutoparError
from autopar.frontends.base import Frontend
from autopar.frontends.linen import LinenFrontend
from autopar.frontends.nnx import NnxFrontend
from autopar.frontends.stored import StoredFrontend, StoredModel


def frontend_for(
    model: Any, variables: Any, example: Callable[[Any], Any] | None, seed: int
) -> Frontend:
    if isinstance(model, StoredModel):
        if variables is not None:
            raise AutoparError("A pretrained model brings its own weights. Drop variables.")
        return StoredFrontend(frontend_for(model.module, model.variables, example, seed))
    if isinstance(model, linen.Module):
        return LinenFrontend(model, variables, example, seed)
    if not isinstance(model, nnx.Module) and not _takes_no_arguments(model):
        raise AutoparError(
            "The model must be an NNX module, a function of no arguments that builds one, or a "
            f"Linen module, not {model!r:.80}."
        )
    if variables is not None:
        raise AutoparError("variables is for Linen modules. An NNX module holds its own: drop it.")
    return NnxFrontend(model)


def _takes_no_arguments(fn: Any) -> bool:
    try:
        inspect.signature(fn).bind()
    except (TypeError, ValueError):
        return False
    return True

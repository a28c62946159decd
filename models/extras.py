"""Libraries that only an extra installs."""

import importlib
from typing import Any

from autopar.errors import AutoparError


def import_extra(module: str, extra: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise AutoparError(
            f"{purpose} needs {module}: {error}. Install autopar's {extra} extra."
        ) from None

"""Safetensors files as parameters that are read block by block."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from autopar.errors import AutoparError
from autopar.models.extras import import_extra
from autopar.models.hub_configs import DecoderConfig
from autopar.models.hub_names import BUFFERS, HEAD, body_prefix, embedding_name, spelling

_FLOATS = ("F64", "F32", "F16", "BF16")
_ROWS_AT_ONCE = 1024


@dataclass(frozen=True)
class Weight:
    """A parameter in our shape. Slicing it reads that block and no more."""

    tensors: Sequence[Any]
    shape: tuple[int, ...]
    is_stack: bool
    is_transposed: bool

    def __getitem__(self, block: tuple[slice, ...]) -> np.ndarray:
        if self.is_stack:
            return np.stack([self._read(tensor, block[1:]) for tensor in self.tensors[block[0]]])
        return self._read(self.tensors[0], block)

    def _read(self, tensor: Any, block: tuple[slice, ...]) -> np.ndarray:
        return tensor[block[::-1]].T if self.is_transposed else tensor[block]


def open_tensors(files: Iterable[Path]) -> dict[str, Any]:
    """By name. Only the files' headers are read."""
    safetensors = import_extra("safetensors", "hub", "Reading a pretrained model")
    tensors = {}
    for path in files:
        try:
            file = safetensors.safe_open(path, "numpy")
        except (OSError, safetensors.SafetensorError) as error:
            raise AutoparError(
                f"Cannot read {path}: {error}. Download it again; in a git clone, run git lfs pull."
            ) from None
        for name in file.keys():  # noqa: SIM118 - it is no mapping
            if name in tensors:
                raise AutoparError(f"{path} holds {name!r}, and so does another file. Keep one.")
            tensors[name] = file.get_slice(name)
    return {name: tensor for name, tensor in tensors.items() if not BUFFERS.fullmatch(name)}


def prefix_in(tensors: Iterable[str], config: DecoderConfig) -> str:
    prefix = body_prefix(config)
    return prefix if any(name.startswith(prefix) for name in tensors) else ""


def as_weights(
    tensors: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]], config: DecoderConfig
) -> dict[str, Weight]:
    """A weight for each path of `shapes`, if the tensors are exactly what those need."""
    prefix = prefix_in(tensors, config)
    spellings = {path: spelling(path, config, prefix) for path in shapes}
    wanted = {
        name: shapes[path][is_stack:][:: -1 if is_transposed else 1]
        for path, (names, is_stack, is_transposed) in spellings.items()
        for name in names
    }
    missing = [name for name in wanted if name not in tensors]
    extra = [name for name in tensors if name not in wanted]
    embedding = prefix + embedding_name(config)
    if HEAD in extra and embedding in tensors and _equal(tensors[HEAD], tensors[embedding]):
        extra.remove(HEAD)  # A tied head, saved twice.
    faults = [
        f"{fault}: {_some(names)}"
        for fault, names in (("missing tensors", missing), ("extra tensors", extra))
        if names
    ]
    if faults:
        raise AutoparError(f"{'; '.join(faults)}. Check that config.json belongs to these weights.")
    for name, shape in wanted.items():
        _check(name, tensors[name], shape)
    return {
        path: Weight([tensors[name] for name in names], shapes[path], is_stack, is_transposed)
        for path, (names, is_stack, is_transposed) in spellings.items()
    }


def _check(name: str, tensor: Any, shape: tuple[int, ...]) -> None:
    if tuple(tensor.get_shape()) != shape:
        raise AutoparError(
            f"{name!r} has the shape {tensor.get_shape()}, but config.json makes it {list(shape)}. "
            "Check that it belongs to these weights."
        )
    if tensor.get_dtype() not in _FLOATS:
        raise AutoparError(
            f"{name!r} is {tensor.get_dtype()}. Use weights that are not quantized: "
            f"{', '.join(_FLOATS)}."
        )


def _equal(first: Any, second: Any) -> bool:
    shape = first.get_shape()
    if not shape or shape != second.get_shape() or first.get_dtype() not in _FLOATS:
        return False
    starts = range(0, shape[0], _ROWS_AT_ONCE)
    blocks = (slice(start, min(start + _ROWS_AT_ONCE, shape[0])) for start in starts)
    return all(np.array_equal(first[rows], second[rows]) for rows in blocks)


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - 5} more" if len(names) > 5 else ""
    return ", ".join(map(repr, names[:5])) + more

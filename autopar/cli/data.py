"""The examples that a config names, split into a training part and a held-out part."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import grain

from autopar.cli.config import DataSection
from autopar.cli.named_functions import import_function, with_options
from autopar.cli.text_files import read_text
from autopar.cli.token_rows import ByteTokenizer, token_rows
from autopar.errors import AutoparError


@dataclasses.dataclass(frozen=True)
class Data:
    """Examples by index."""

    training: grain.MapDataset
    held_out: grain.MapDataset | None
    batch_size: int
    vocab_size: int | None  # None for data that the user's function made

    def training_batches(self, seed: int) -> grain.MapDataset:
        """Endless, and shuffled anew each epoch. Batch i depends on the seed and i alone."""
        return self.training.shuffle(seed=seed).repeat().batch(self.batch_size)

    def held_out_batches(self, limit: int | None) -> Iterator[Any]:
        if self.held_out is not None:
            batches = self.held_out.batch(self.batch_size)
            yield from (batches[index] for index in range(len(batches))[:limit])


@contextlib.contextmanager
def open_data(section: DataSection) -> Iterator[Data]:
    if section.function is not None:
        yield _split(_users_examples(section.function, section.options), section, None)
        return
    tokenizer = ByteTokenizer()
    with token_rows(_text(section), tokenizer, section.seq_len) as rows:
        yield _split(rows, section, tokenizer.vocab_size)


def _text(section: DataSection) -> Iterator[str]:
    if section.path is None:
        from pydoc_data.topics import topics

        return iter(topics.values())
    path = Path(section.path).expanduser()
    return read_text(path, field=section.field, keep_blank_lines=section.keep_blank_lines)


def _users_examples(name: str, options: dict[str, Any]) -> Any:
    examples = with_options(import_function(name, "data.function"), options, "data.options")()
    indexed = hasattr(examples, "__len__") and hasattr(examples, "__getitem__")
    if not indexed or isinstance(examples, dict | str):
        raise AutoparError(
            f"data.function {name!r} returned a {type(examples).__name__}. Return a sequence of "
            "examples: a list, or anything else with a length that can be read by index."
        )
    return examples


def _split(examples: Any, section: DataSection, vocab_size: int | None) -> Data:
    """Holds out the end, since neighbouring rows of a text are too alike to test each other."""
    count = len(examples)
    cut = count - math.ceil(count * section.holdout)
    if cut < 1:
        fix = "Give more data" + (", or set data.holdout=0." if count else ".")
        source = section.function or section.path or "The built-in text"
        raise AutoparError(f"{source} gives {count} example(s), and none to train on. {fix}")
    whole = grain.MapDataset.source(examples)
    return Data(whole[:cut], whole[cut:] if cut < count else None, section.batch_size, vocab_size)

"""Where, at a module, a pipeline is cut."""

import enum


class SplitPoint(enum.Enum):
    """In a `split_spec`: cut just before the module, or just after it."""

    BEGINNING = "BEGINNING"
    END = "END"

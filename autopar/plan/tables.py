"""A Plan as text."""

import io
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from rich import box
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table

from autopar.plan.folding import fold
from autopar.program.stamps import role_name
from autopar.sharding.mesh import describe

if TYPE_CHECKING:
    from autopar.plan.report import Plan


class Section(NamedTuple):
    title: str
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]


def sections(plan: "Plan") -> list[Section]:
    params = fold(plan.shapes, str, lambda path: (plan.shapes[path], tuple(plan.placements[path])))
    sends = fold(plan.collectives, lambda c: c.path, lambda c: (c.kind, c.role, c.mesh_dims))
    return [
        Section(
            "Parameters",
            ["path", "shape", *plan.mesh.dim_names],
            [
                [name, str(list(plan.shapes[path])), *map(_short, plan.placements[path])]
                for name, (path, *_) in params
            ],
        ),
        Section(
            f"Collectives: {decimal(plan.traffic_bytes)} sent per device and step",
            ["path", "role", "kind", "over", "times", "sent"],
            [
                [
                    name or "(top level)",
                    role_name(group[0].role),
                    group[0].kind,
                    " x ".join(group[0].mesh_dims),
                    str(sum(collective.count for collective in group)),
                    decimal(sum(collective.bytes for collective in group)),
                ]
                for name, group in sends
            ],
        ),
        Section(
            f"Memory per device: an estimated {decimal(plan.memory_bytes)}",
            ["what", "bytes"],
            [[name, decimal(size)] for name, size in plan.memory.items()],
        ),
    ]


def plan_text(plan: "Plan") -> str:
    # No markup: a module's name is the user's text.
    console = Console(
        file=io.StringIO(),
        width=200,
        markup=False,
        emoji=False,
        highlight=False,
        color_system=None,
        force_jupyter=False,
    )
    with console.capture() as captured:
        console.print(f"Plan for mesh {describe(plan.mesh)}")
        for section in sections(plan):
            console.print(f"\n{section.title}")
            table = Table(*section.headings, box=box.MARKDOWN, show_edge=False)
            for row in section.rows:
                table.add_row(*row)
            if section.rows:
                console.print(table)
    lines = [line.rstrip() for line in captured.get().splitlines()]
    if plan.notes:
        lines += ["", "Notes", *(f"- {note}" for note in plan.notes)]
    return "\n".join(lines)


def _short(placement: object) -> str:
    return repr(placement).removesuffix("()")

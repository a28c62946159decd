"""The best placement of a Graph on one mesh."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

from autopar.plan.pins import Pins
from autopar.plan.propagation import propagate
from autopar.planner.cluster import Cluster
from autopar.planner.formulation import Candidate, Formulation
from autopar.planner.graph import Graph, Task
from autopar.planner.solver import Problem, solve
from autopar.program.ir import Op, Program, Value
from autopar.rules.factors import Strategy
from autopar.sharding.layout import Layout, Sizes

# All axes are solved at once if the nodes have no more candidates than this between them.
_JOINT_CANDIDATES = 400


@dataclass(frozen=True)
class Placement:
    """With the integer program's own figures for it."""

    picks: list[Candidate]
    seconds: float
    memory: float
    gap: float


class MeshSearch:
    def __init__(self, graph: Graph, cluster: Cluster, sizes: Sizes, deadline: float) -> None:
        self.graph, self.deadline = graph, deadline
        self.formulation = Formulation(graph, cluster, sizes)
        self.axes = [axis for axis, size in enumerate(sizes) if size > 1]
        self._problems: dict[tuple[tuple[Candidate, ...], ...], Problem] = {}

    def fastest(self, like: Placement | None = None, worth: float = math.inf) -> Placement:
        """With no limit on memory. A large problem is solved an axis at a time, slowest first.

        It starts from what a `like` mesh got, and stops early if that takes over `worth` seconds.
        """
        start = Placement(like.picks if like else self.formulation.start(), math.inf, math.inf, 1)
        if like is None:
            return self._descend(start, [*self.axes, *self.axes[-2::-1]], None)
        first = self._descend(start, self.axes[-1:], None)
        return first if first.seconds > worth else self._descend(first, self.axes[-2::-1], None)

    def within(self, limit: float, start: Placement) -> Placement:
        """The fastest that fits, or else the smallest."""
        return self._descend(start, [*self.axes, *self.axes[-2::-1]], limit)

    def strategies(self, placement: Placement) -> dict[Op, Strategy]:
        return {
            site.op: self.formulation.strategy(site, placement.picks[node])
            for site, (node, _) in self.graph.groups.members.items()
            if site.kind == "op" and site.op
        }

    def layout(self, placement: Placement, value: Value) -> Layout:
        site, index = self.graph.makers[value]
        node = self.graph.groups.members[site].node
        return self.formulation.strategy(site, placement.picks[node]).outputs[index]

    def _descend(self, placement: Placement, axes: Sequence[int], limit: float | None) -> Placement:
        joint = sum(len(node.choices) ** len(self.axes) for node in self.graph.groups.nodes)
        if axes and (joint <= _JOINT_CANDIDATES or len(self.axes) == 1):
            return self._improve(placement, self.axes, limit)
        for axis in axes:
            placement = self._improve(placement, [axis], limit)
        return placement

    def _improve(self, current: Placement, axes: Sequence[int], limit: float | None) -> Placement:
        candidates = tuple(
            tuple(self.formulation.candidates(node, pick, axes))
            for node, pick in zip(self.graph.groups.nodes, current.picks)
        )
        left = self.deadline - time.monotonic()
        if left <= 0:
            return current
        if candidates not in self._problems:
            self._problems[candidates] = self.formulation.problem(candidates)
        problem = self._problems[candidates]
        solution = solve(problem, limit, left)
        if solution is None:
            return current
        picks = [found[pick] for found, pick in zip(candidates, solution.picks)]
        return Placement(picks, *problem.outcome(solution.picks), solution.gap)


def place_automatically(program: Program, cluster: Cluster, time_limit: float = 30) -> Program:
    """`propagate`, with each strategy and each input that is not `given` chosen by the search."""
    assert program.mesh is not None
    sizes = tuple(program.mesh.shape)
    if math.prod(sizes) == 1 or not program.body:
        return propagate(program)
    pinned = {
        program.inputs[index]: {axis: layout.state(axis) for axis in range(len(sizes))}
        for index, layout in program.given.items()
    }
    graph = Graph(Task(program, pinned=pinned))
    search = MeshSearch(graph, cluster, sizes, time.monotonic() + time_limit)
    placement = search.fastest()
    if placement.memory > cluster.memory:
        placement = search.within(cluster.memory, placement)
    inputs = {
        index: search.layout(placement, value).reduced().dividing(value.shape, sizes)
        for index, value in enumerate(program.inputs)
    }
    pins = Pins({**inputs, **program.given}, strategies=search.strategies(placement))
    return propagate(program, pins)

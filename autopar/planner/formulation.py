"""From a Graph and each node's candidates on a mesh to the costs of the integer program."""

import itertools
import math
from collections.abc import Hashable, Sequence

import numpy as np

from autopar.planner.cluster import Cluster
from autopar.planner.costs import prices
from autopar.planner.graph import Flow, Graph, whole_bytes
from autopar.planner.groups import Following, Node
from autopar.planner.sites import Site
from autopar.planner.solver import BACKGROUND, BLOCKING, COMPUTE, MEMORY, Event, Problem
from autopar.rules.factors import Rule, Strategy
from autopar.sharding.layout import Layout, Sizes, group_size, local_bytes

# A node's choice on each mesh axis.
Candidate = tuple[int, ...]
Layouts = tuple[Layout, ...]

# The most padding that a split may need, in an op and in a stored input.
_PADDING, _STORED_PADDING = 1 / 3, 0.02
# Gathering a weight against its pin costs this many times as much, which rules it out.
_AGAINST_A_PIN = 1e4


class Formulation:
    def __init__(self, graph: Graph, cluster: Cluster, sizes: Sizes) -> None:
        self.graph, self.sizes, self.prices = graph, sizes, prices(cluster, sizes)
        self._strategies: dict[Hashable, Strategy] = {}
        self._work: dict[Hashable, np.ndarray] = {}
        self._channels = MEMORY + len(graph.moments)

    def start(self) -> list[Candidate]:
        """Everything replicated, but for the pins."""
        axes = range(len(self.sizes))
        return [tuple(_allowed(node, axis)[0] for axis in axes) for node in self.graph.groups.nodes]

    def candidates(self, node: Node, current: Candidate, axes: Sequence[int]) -> list[Candidate]:
        """The sound changes to `current` on these axes."""
        rule, sizes = node.leader.rule, self.sizes
        most = _STORED_PADDING if node.leader.kind == "input" else _PADDING
        per_axis = [_allowed(node, a) if a in axes else [now] for a, now in enumerate(current)]
        found = []
        for candidate in itertools.product(*per_axis):
            options = [node.choices[choice] for choice in candidate]
            if rule.allows(options, sizes):
                splits = rule.strategy(options).splits
                padding = max(
                    (_padding(rule, name, on, sizes) for name, on in splits.items()), default=0
                )
                ways = math.prod(group_size(on, sizes) for on in splits.values())
                if padding <= most or candidate == current:
                    found.append((candidate, ways, padding))
        # No device repeats a matmul that could be shared out evenly.
        least = max((ways for _, ways, padding in found if rule.flops and not padding), default=0)
        return [candidate for candidate, ways, _ in found if ways >= least] or [current]

    def strategy(self, site: Site, candidate: Candidate) -> Strategy:
        return self._resolved(site.rule, self.graph.groups.members[site].options, candidate)

    def problem(self, candidates: Sequence[Sequence[Candidate]]) -> Problem:
        graph, members = self.graph, self.graph.groups.members
        nodes = [np.zeros((len(found), self._channels)) for found in candidates]
        problem = Problem(self.prices.cluster.overlap, nodes)
        strategies: dict[Site, list[Strategy]] = {}
        for site, (node, _) in members.items():
            strategies[site] = [self.strategy(site, candidate) for candidate in candidates[node]]
            self._add_site(nodes[node], site, strategies[site])
        # Like flows of repeated blocks become one term.
        flows: dict[Hashable, tuple[Flow, np.ndarray]] = {}
        for flow in graph.flows:
            site, index = flow.maker
            source = (members[site].node, tuple(s.outputs[index] for s in strategies[site]))
            targets = dict.fromkeys(
                (members[reader].node, tuple(s.inputs[i] for s in strategies[reader]))
                for reader, i in flow.readers
            )
            targets.pop(source, None)
            if targets:
                key = (source, tuple(targets), flow.value.aval, flow.is_background, flow.computed)
                _, scale = flows.setdefault(key, (flow, np.zeros(self._channels)))
                scale[:MEMORY] += flow.times
                scale[MEMORY:] += flow.copies
        for (source, wanted, *_), (flow, scale) in flows.items():  # type: ignore[misc]
            self._add_flow(problem, flow, scale, source, wanted)
        return problem

    def _resolved(self, rule: Rule, following: Following, candidate: Candidate) -> Strategy:
        key = (rule, id(following), candidate)
        if key not in self._strategies:
            options = [following[choice][0] for choice in candidate]
            if not rule.allows(options, self.sizes):
                options = [rule.options[0]] * len(candidate)
                for axis, choice in enumerate(candidate):
                    for options[axis] in (*following[choice], rule.options[0]):
                        if rule.allows(options, self.sizes):
                            break
            self._strategies[key] = rule.strategy(options)
        return self._strategies[key]

    def _add_site(self, costs: np.ndarray, site: Site, strategies: Sequence[Strategy]) -> None:
        graph, price = self.graph, self.prices
        for index, value in enumerate(site.outputs):
            if value in graph.held:
                local = [local_bytes(value.aval, s.outputs[index], self.sizes) for s in strategies]
                costs[:, MEMORY:] += np.outer(local, graph.held[value])
        if site.kind == "op" and site.op and site.outputs:
            times, fused = graph.times(site.outputs[0]), graph.lifetimes.fused
            for cost, strategy in zip(costs, strategies):
                key = (
                    site.rule,
                    site.op.name,
                    id(strategy),
                    *map(fused.__contains__, site.inputs + site.outputs),
                )
                if key not in self._work:
                    work = price.work(site.op, strategy, fused)
                    self._work[key] = np.array([work, price.exchanges(site.op, strategy)[0]])
                cost[COMPUTE : BLOCKING + 1] += times * self._work[key]

    def _add_flow(
        self,
        problem: Problem,
        flow: Flow,
        scale: np.ndarray,
        source: tuple[int, Layouts],
        targets: Sequence[tuple[int, Layouts]],
    ) -> None:
        maker, made = source
        events: dict[tuple[Layout, Layout], list[Event]] = {}
        for reader, wanted in targets:
            nodes = (maker,) if reader == maker else (min(maker, reader), max(maker, reader))
            shape = tuple(len(problem.nodes[node]) for node in nodes)
            for move in itertools.product(dict.fromkeys(made), dict.fromkeys(wanted)):
                gives = np.array([layout == move[0] for layout in made])
                takes = np.array([layout == move[1] for layout in wanted])
                mask = gives & takes if reader == maker else np.outer(gives, takes)
                if move[0] != move[1] and mask.any():
                    events.setdefault(move, []).append(
                        Event(nodes, mask.T if reader < maker else mask)
                    )
            if len(nodes) == 2 and nodes not in problem.pairs:
                problem.pairs[nodes] = np.zeros((*shape, self._channels))
        for move, happenings in events.items():
            cost = scale * self._reshard(flow, *move)
            if len(happenings) > 1:
                problem.shared.append((cost, happenings))
            else:
                ((nodes, mask),) = happenings
                (problem.pairs[nodes] if len(nodes) == 2 else problem.nodes[maker])[mask] += cost

    def _reshard(self, flow: Flow, source: Layout, target: Layout) -> np.ndarray:
        cost = np.zeros(self._channels)
        seconds = self.prices.reshard(source, target, whole_bytes(flow.value), flow.is_background)
        cost[BACKGROUND if flow.is_background else BLOCKING] = seconds
        if any(source.state(axis) not in (None, target.state(axis)) for axis in flow.computed):
            cost[BLOCKING] = _AGAINST_A_PIN * seconds
        cost[MEMORY:] = local_bytes(flow.value.aval, target, self.sizes)
        return cost


def _allowed(node: Node, axis: int) -> list[int]:
    pinned, choices = node.leader.pinned, range(len(node.choices))
    if axis not in pinned:
        return list(choices)
    return [choice for choice in choices if node.choices[choice].outputs[0] == pinned[axis]] or [0]


def _padding(rule: Rule, factor: str, axes: Sequence[int], sizes: Sizes) -> float:
    length = rule.factors[factor].size
    return -length % group_size(axes, sizes) / length

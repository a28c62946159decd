"""The candidates that a search has priced so far: which of them fit, and which one leads."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Hashable

from autopar.costs.model import Estimate
from autopar.planner.candidates import Candidate
from autopar.report.plan import Plan

# Estimates that are closer than this say nothing about which plan is faster.
TIE = 1.005
# A plan that takes this many times as long as the winner is no runner-up.
_FAR_BEHIND = 5


class Standings:
    def __init__(self, usable: float) -> None:
        """`usable` is the bytes that an estimate may reach."""
        self.usable = usable
        self.found: list[Candidate] = []
        # Plans that take no solver, for when it finds none that fits.
        self.fallbacks: list[Candidate] = []
        # Data parallelism and FSDP at their best, which the report always shows.
        self._baselines: dict[str, Candidate] = {}
        # By `_family`: how much more a whole step has turned out to hold than its folded one.
        self._unseen_bytes: dict[Hashable, float] = defaultdict(float)

    def excess(self, candidate: Candidate) -> float:
        """Return the bytes by which it is too large. Below 0 it has room to spare."""
        return candidate.memory_bytes + self._unseen(candidate) - self.usable

    def fits(self, candidate: Candidate) -> bool:
        return self.excess(candidate) <= 0

    @property
    def best(self) -> Candidate:
        """The fastest that fits, or else the smallest."""
        return min(self.found if self.has_fit else self.found + self.fallbacks, key=self._rank)

    @property
    def to_beat(self) -> float:
        """The seconds of the fastest that fits."""
        return min((c.seconds for c in self.found if self.fits(c)), default=math.inf)

    @property
    def has_fit(self) -> bool:
        return self.to_beat < math.inf

    def could_gain(self, waiting_share: float) -> bool:
        """Return whether the best is too large, or waits for more than this share of its step."""
        best = self.best
        waits = best.costs.compute_seconds < (1 - waiting_share) * best.seconds
        return waits or not self.fits(best)

    def add(self, candidate: Candidate) -> None:
        """Add it, unless it only spells on more mesh dims what a plan that fits does as fast."""
        is_repeat = any(
            (other.options, other.kind) == (candidate.options, candidate.kind)
            and other.mesh.ndim < candidate.mesh.ndim
            and other.seconds <= TIE * candidate.seconds
            and self.fits(other)
            for other in self.found
        )
        if not is_repeat:
            self.found.append(candidate)

    def add_baseline(self, name: str, candidate: Candidate) -> None:
        both = (self._baselines.get(name), dataclasses.replace(candidate, kind=name))
        self._baselines[name] = min(filter(None, both), key=self._rank)

    def runners_up(self, winner: Candidate) -> list[Candidate]:
        """Return the baselines, and the best of each other kind that has something to be said for
        it.
        """
        by_kind = dict(self._baselines)
        for other in sorted(self.found, key=self._rank):
            slowest = winner.seconds * (_FAR_BEHIND if self.fits(other) else 1)
            if other.kind != winner.kind and (other.seconds <= slowest or not by_kind):
                by_kind.setdefault(other.kind, other)
        return list(by_kind.values())

    def confirm(self, candidate: Candidate, plan: Plan) -> None:
        """Give it the memory of its whole step. A pipeline's time is known only now, too."""
        assert plan.breakdown is not None
        costs = dataclasses.replace(candidate.costs, live=plan.breakdown.live)
        if plan.pipeline:
            busy = plan.breakdown.compute_seconds
            costs = Estimate(plan.step_seconds, busy, plan.traffic_bytes, costs.live)
        confirmed = dataclasses.replace(candidate, costs=costs, plan=plan)
        for pool in (self.found, self.fallbacks):
            pool[:] = [confirmed if each is candidate else each for each in pool]
        if plan.memory_bytes > self.usable:
            self._unseen_bytes[_family(candidate)] = plan.memory_bytes - candidate.memory_bytes

    def drop_pipelines(self) -> None:
        for pool in (self.found, self.fallbacks):
            pool[:] = [each for each in pool if each.stages == 1]

    def _unseen(self, candidate: Candidate) -> float:
        return 0 if candidate.plan else self._unseen_bytes[_family(candidate)]

    def _rank(self, candidate: Candidate) -> tuple[float, ...]:
        return max(self.excess(candidate), 0), candidate.seconds, candidate.memory_bytes


def _family(candidate: Candidate) -> Hashable:
    """A folded step mostly misses saved activations and logits, which these settings decide."""
    recompute, is_chunked = candidate.options.recompute, candidate.options.loss_chunks > 1
    return candidate.stages, recompute.mode, bool(recompute.saved), is_chunked

"""The search for a plan: it tries settings and meshes, and the integer program places each pair.

1. Settings go from the fastest to the leanest (recompute, a chunked loss, microbatches), and stop
   as soon as memory costs no time. Room that full recompute leaves is spent by value.
2. Each is tried on meshes of one and two dims, and as a pipeline if the hosts' network is slow.
3. The best mesh's dims are split further, up to four, for as long as that pays.
4. If nothing fits, all that is tried again with the optimizer's state in host memory.
5. The winner is built in full, which confirms its figures.

Every loop ends by a count or for lack of gain. So the result does not depend on the clock, unless
the user gives a `time_limit`.
"""

import math
import time
from collections.abc import Callable, Sequence
from functools import cached_property

from autopar.errors import AutoparError
from autopar.planner import candidates, saving, verdict
from autopar.planner.budget import MARGINS, Budget
from autopar.planner.candidates import Candidate
from autopar.planner.mesh_search import MeshSearch, Solution
from autopar.planner.meshes import MakeMesh, divisors, finer_meshes, pipeline_meshes, stages_of
from autopar.planner.settings import Settings
from autopar.planner.standings import TIE, Standings
from autopar.planner.traces import Traces
from autopar.report.plan import Plan
from autopar.report.recipe import Search
from autopar.sharding.mesh import ProcessMesh
from autopar.step.config import DpConfig, PpConfig
from autopar.step.options import StepOptions

# A more intricate plan must be able to gain this much.
_WORTHWHILE = 1.02
# A smaller share of the step is not worth a second kind of layer, which takes time to compile.
_NOTICEABLE = 0.003
# The shares of the step spent waiting above which other meshes, or a pipeline, can pay.
_WAITS_LITTLE, _WAITS_FOR_PIPELINE = 0.05, 0.1
# On this many devices, two mesh dims are enough unless nothing fits.
_FEW_DEVICES = 8
_PIPELINE_DEPTHS, _MICROBATCHES_PER_STAGE, _MICROBATCH_COUNTS = 3, 16, 3


class PlanSearch:
    """`meshes` are those to start from. `make_mesh` is None if the user gave the mesh."""

    def __init__(
        self,
        traces: Traces,
        options: StepOptions,
        meshes: Sequence[ProcessMesh],
        make_mesh: MakeMesh | None,
        budget: Budget,
    ) -> None:
        self.traces, self.options, self.meshes, self.make_mesh = traces, options, meshes, make_mesh
        self.budget, self.usable, self._deadline = budget, budget.usable, budget.deadline
        self.standings = Standings(self.usable)
        self.settings = Settings(traces, options, meshes[-1], self.usable)
        self.devices = math.prod(meshes[0].shape)
        self.advice: list[str] = []
        self._may_pipeline = self.devices > traces.cluster.link_devices
        self.solve_seconds, self.timed_out = 0.0, False
        self._longest, self._checked_at = 0.0, time.monotonic()

    def run(self, build: Callable[[Candidate], Plan]) -> tuple[Candidate, Search]:
        """Return the winner, with which `build` has been called, and the record of the search."""
        standings = self.standings
        self._explore()
        # The smallest is built too, so that a refusal gives a size at which a plan exists.
        while (best := standings.best).plan is None:
            seemed_to_fit = standings.fits(best)
            if self.timed_out and not seemed_to_fit:
                break
            try:
                plan = build(best)
            except AutoparError:
                if best.stages == 1 or self.options.config.pp_config:
                    raise
                # The user asked for no pipeline, and this model cannot be cut into one.
                self._may_pipeline = False
                standings.drop_pipelines()
                continue
            standings.confirm(best, plan)
            if seemed_to_fit and plan.memory_bytes > self.usable:
                self._explore()
        if best.plan is not None and standings.fits(best):
            return best, self._record(best, best.plan)
        if self.timed_out:
            raise verdict.out_of_time(self.budget.time_limit, self.budget.limit)
        raise verdict.no_fit(best, self.options, self.budget.limit, self.usable, self.advice)

    def _explore(self) -> None:
        standings = self.standings
        if self.options.config.pp_config:
            self._try_pipelines(self.meshes)
        else:
            if self._try_settings(self.options, self.meshes):
                self._try_microbatches()
            is_open = self._may_pipeline and self._chooses_mesh
            if self.make_mesh and is_open and standings.could_gain(_WAITS_FOR_PIPELINE):
                host = self.traces.cluster.link_devices
                self._try_pipelines(pipeline_meshes(self.make_mesh, self.devices, host))
        if not standings.found and not standings.fallbacks:
            raise AutoparError(
                "The model has fewer layers than the pipeline has stages. Use fewer."
            )
        while self._try_more_dims():
            pass
        if not standings.fits(standings.best) and self._may_offload():
            self.options = self.options.replace(offload=True)
            self._explore()
        self._save_in_some_layers()

    def _may_offload(self) -> bool:
        """The copies to and from the host are slow, so this is the last resort."""
        is_open = self.options.is_open("offload") and not self.options.offload
        has_state = self.standings.best.costs.memory.get("optimizer state", 0) > 0
        return is_open and has_state and self._has_time()

    def _is_hopeless(self, options: StepOptions) -> bool:
        """Return whether this much recompute was seen to compute for as long as the best plan."""
        like = [
            c for c in self.standings.found if c.options.recompute.mode == options.recompute.mode
        ]
        bounds = [
            self.settings.lower_bound(c.options, c.costs.compute_seconds, c.memory_bytes)
            for c in like
        ]
        return min(bounds, default=0) * _WORTHWHILE >= self.standings.to_beat

    def _has_time(self, needed: float = 0) -> bool:
        """Return whether the longest stretch of work so far, or these seconds, would still fit."""
        now = time.monotonic()
        self._longest, self._checked_at = max(self._longest, now - self._checked_at), now
        self.timed_out |= now + max(self._longest, needed) >= self._deadline
        return not self.timed_out

    def _has_time_to_trace(self) -> bool:
        """Microbatches take another trace of the user's model, and a proof that is as long."""
        return self._has_time(2 * self.traces.trace_seconds)

    # Settings.

    def _try_settings(self, base: StepOptions, meshes: Sequence[ProcessMesh]) -> bool:
        """Return whether the limit on memory costs time."""
        first, ladder = len(self.standings.found), self.settings.ladder(base, meshes[-1])
        is_tight = False
        for options in ladder:
            if options is not ladder[-1] and not self._has_time():
                if self.standings.has_fit:
                    break
                continue
            # The leanest is tried in any case, since a refusal gives its figures.
            too_large = self.traces.least_bytes(meshes[-1], options) > self.usable
            if (too_large and options is not ladder[-1]) or self._try_meshes(options, meshes):
                is_tight = True
            elif not self.settings.leaner_may_be_faster(options):
                break
        self._save_in_all_layers(self.standings.found[first:])
        return is_tight

    def _try_microbatches(self) -> None:
        if not self.options.is_open("microbatches") or not self._has_time_to_trace():
            return
        standings, least = self.standings, self.traces.least_bytes
        chunks, counts = standings.best.options.loss_chunks, divisors(self.traces.example.rows)[1:]
        for recompute in self.settings.modes_for_microbatches:
            options = self.options.replace(recompute=recompute, loss_chunks=chunks)
            enough = [k for k in counts if least(self.meshes[-1], options, k) <= self.usable]
            # Before a refusal, the leanest mode also tries the most microbatches.
            is_leanest = recompute.mode == self.settings.modes[-1]
            last_resort = enough[_MICROBATCH_COUNTS:][-2:] if is_leanest else []
            for count in enough[:_MICROBATCH_COUNTS] + last_resort:
                is_late = not self._has_time_to_trace()
                if is_late or self._is_hopeless(options) or not self._may_accumulate(count):
                    break
                first, fewer = len(standings.found), max(chunks // count, 1)
                cut = options.replace(loss_chunks=fewer, microbatches=count)
                self._try_meshes(cut, self._near_the_best(cut))
                self._save_in_all_layers(standings.found[first:])
                tried = standings.found[first:]
                # More microbatches are only slower, so they are for plans that would win.
                would_win = any(each.seconds < standings.to_beat for each in tried)
                if any(map(standings.fits, tried)) or not would_win:
                    break
            if standings.has_fit and standings.best.options.recompute.mode != "full":
                return

    def _near_the_best(self, options: StepOptions) -> Sequence[ProcessMesh]:
        """Once a plan fits, return its mesh or the first with enough rows, and the next one."""
        if not self.standings.has_fit or self.devices <= _FEW_DEVICES:
            return self.meshes
        meshes = self._promising(self.meshes, self.traces.rows(options))
        replicas = self.standings.best.mesh.shape[0]
        return [mesh for mesh in meshes if mesh.shape[0] <= replicas][:2] or meshes

    def _may_accumulate(self, count: int) -> bool:
        reason = self.traces.why_not_split(self.meshes[-1], self.options, count)
        if reason and not self.advice:
            self.advice = [
                f"accumulate_steps={count} would save memory, and may give a faster plan. It was "
                f"not set because it could change the result: {reason}."
            ]
        return reason is None

    def _save_in_all_layers(self, tried: Sequence[Candidate]) -> None:
        lean = [c for c in tried if self.standings.fits(c) and self.settings.may_save(c.options)]
        if not lean:
            return
        start = min(
            lean, key=lambda c: self.settings.lower_bound(c.options, c.seconds, c.memory_bytes)
        )
        room = -self.standings.excess(start)
        while self._has_time() and (chosen := self._choose_saved(start, room, True)).names:
            gain = chosen.seconds * start.options.microbatches
            if start.seconds - gain >= self.standings.to_beat:
                return
            options = start.options.saving(chosen.names)
            fastest, fitted = self._try_mesh(start.mesh, options)
            if fitted and fitted.seconds <= _WORTHWHILE * fastest.seconds:
                return
            room = chosen.bytes - 1

    def _save_in_some_layers(self) -> None:
        """The folded step cannot show layers that differ, so their figures are added to it."""
        best = self.standings.best
        is_open = self.settings.may_save(best.options) and best.stages == 1
        if is_open and self.standings.fits(best) and not best.plan and self._has_time():
            chosen = self._choose_saved(best, -self.standings.excess(best), False)
            if chosen.seconds * best.options.microbatches > _NOTICEABLE * best.seconds:
                self.standings.found.append(candidates.with_saved(best, chosen))

    def _choose_saved(self, start: Candidate, room: float, in_all_layers: bool) -> saving.Saving:
        forward, cluster = self.traces.forward(start.mesh, start.options), self.traces.cluster
        return saving.choose_saved(forward, start.step, cluster, room, in_all_layers=in_all_layers)

    # Meshes.

    @cached_property
    def _chooses_mesh(self) -> bool:
        is_open = self.make_mesh is not None and not self.options.config.is_manual
        return is_open and not self.traces.has_own_placements(self.meshes[0], self.options)

    def _try_meshes(self, options: StepOptions, meshes: Sequence[ProcessMesh]) -> bool:
        """Return whether a plan that is too large would beat all that fit."""
        self._try_baselines(options, meshes[0])
        meshes = self._promising(meshes, self.traces.rows(options))
        too_large = least = math.inf
        slower = 0
        for mesh in meshes:
            is_settled = slower >= 2 or (mesh is not meshes[0] and self._is_hopeless(options))
            if is_settled or self._leaves_host_needlessly(mesh, options) or not self._has_time():
                break
            fastest, fitted = self._try_mesh(mesh, options)
            if fitted is not fastest:
                too_large = min(too_large, fastest.seconds)
            # More ways of splitting the model cost more traffic, so the times soon only rise.
            bound = self.settings.lower_bound(options, fastest.seconds, fastest.memory_bytes)
            # A tie is a reason to go on only if the best plan waits.
            bar = least * TIE if self.standings.could_gain(_WAITS_LITTLE) else least / TIE
            slower = slower + 1 if bound > bar and self.standings.has_fit else 0
            least = min(least, bound) if mesh.ndim > 1 else least
        return too_large < self.standings.to_beat or not self.standings.has_fit

    def _leaves_host_needlessly(self, mesh: ProcessMesh, options: StepOptions) -> bool:
        """Return whether the last dim spans hosts, though a plan fits and each host has rows.

        Two hosts are still worth a try if the best plan waits.
        """
        host = self.traces.cluster.link_devices
        has_rows = self.traces.rows(options) * host >= self.devices // stages_of(
            mesh, options.config
        )
        is_free = self._chooses_mesh and not options.config.pp_config and self.standings.has_fit
        if not (is_free and has_rows and mesh.ndim > 1):
            return False
        return mesh.shape[-1] > host * (2 if self.standings.could_gain(_WAITS_LITTLE) else 1)

    def _promising(self, meshes: Sequence[ProcessMesh], rows: int) -> Sequence[ProcessMesh]:
        """If a few neighbours can share each row, no more than that are made to."""
        enough = [mesh for mesh in meshes if mesh.shape[0] <= rows]
        share_a_row = self.devices // enough[0].shape[0] if enough else math.inf
        return enough if share_a_row <= _FEW_DEVICES < self.devices else meshes

    def _try_mesh(
        self, mesh: ProcessMesh, options: StepOptions
    ) -> tuple[Candidate, Candidate | None]:
        """Return the fastest plan, and the fastest that fits if that has a chance to win."""
        search = self._mesh_search(mesh, options)
        began = time.monotonic()
        solution = search.fastest(self.traces.data_parallel_hint(mesh, options))
        self.solve_seconds += time.monotonic() - began
        return self._fit(mesh, options, search, solution)

    def _mesh_search(self, mesh: ProcessMesh, options: StepOptions) -> MeshSearch:
        sizes, step = self.traces.stage_mesh(mesh, options).shape, self.traces.step(mesh, options)
        graph = step.graph(stages_of(mesh, options.config))
        byte_price = self.settings.byte_price(options)
        return MeshSearch(graph, self.traces.cluster, tuple(sizes), self._deadline, byte_price)

    def _fit(
        self, mesh: ProcessMesh, options: StepOptions, search: MeshSearch, solution: Solution
    ) -> tuple[Candidate, Candidate | None]:
        fastest = candidate = candidates.solved(self.traces, mesh, options, search, solution)
        self.standings.add(fastest)
        for margin in MARGINS:
            bound = self.settings.lower_bound(options, candidate.seconds, candidate.memory_bytes)
            if self.standings.fits(candidate) or bound >= self.standings.to_beat:
                break
            # The linear form misses a little, which the lowered step has just shown.
            target = solution.memory - self.standings.excess(candidate) - margin * self.usable
            began = time.monotonic()
            solution = search.within(max(target, 1), solution)
            self.solve_seconds += time.monotonic() - began
            candidate = candidates.solved(self.traces, mesh, options, search, solution)
            self.standings.add(candidate)
            if solution.memory > target:  # it is as small as can be
                break
        return fastest, candidate if self.standings.fits(candidate) else None

    def _try_baselines(self, options: StepOptions, mesh: ProcessMesh) -> None:
        traces = self.traces
        if self.devices == 1:
            self.standings.fallbacks.append(candidates.propagated(traces, mesh, options, options))
            return
        if options.config.is_manual and (options.config.dp_config or options.config.style_sections):
            self.standings.fallbacks.append(candidates.as_configured(traces, mesh, options))
        if traces.has_own_placements(mesh, options):
            self.standings.fallbacks.append(candidates.propagated(traces, mesh, options, options))
            return
        stage_devices = self.devices // stages_of(mesh, options.config)
        is_idle = traces.rows(options) < stage_devices
        for name, level in {"data parallel": 0, "FSDP": 3}.items():
            if is_idle and (not level or self.standings.has_fit):
                continue
            flat = candidates.data_parallel(traces, mesh, options, DpConfig(sharding_level=level))
            if not options.config.dp_config and not options.config.style_sections:
                (self.standings.fallbacks if is_idle else self.standings.found).append(flat)
            if not is_idle and not options.config.pp_config:
                self.standings.add_baseline(name, flat)

    def _try_more_dims(self) -> bool:
        """Split a dim of the best mesh in two, and solve both halves again. Return if that paid."""
        standings, coarse = self.standings, self.standings.best
        is_needed = self.devices > _FEW_DEVICES or not standings.fits(coarse)
        if not (self._chooses_mesh and is_needed and standings.could_gain(_WAITS_LITTLE)):
            return False
        if self.make_mesh is None or coarse.solution is None or coarse.mesh.ndim == 1:
            return False
        options, host, before = coarse.options, self.traces.cluster.link_devices, standings.found[:]
        for axis, mesh in finer_meshes(self.make_mesh, coarse.mesh, options.config, host):
            if self._has_time():
                search = self._mesh_search(mesh, options)
                target = coarse.solution.memory - standings.excess(coarse)
                began = time.monotonic()
                solution = search.refined(coarse.solution, axis, max(target, 1))
                self.solve_seconds += time.monotonic() - began
                self._fit(mesh, options, search, solution)
        finer = standings.best
        if standings.fits(coarse) and finer.seconds * _WORTHWHILE > coarse.seconds:
            standings.found = before
            return False
        return finer.mesh.ndim > coarse.mesh.ndim

    def _try_pipelines(self, meshes: Sequence[ProcessMesh]) -> None:
        options, depths = self.options, set[int]()
        options = options.with_sections(
            pp_config=options.config.pp_config or PpConfig(split_spec="auto")
        )
        for mesh in meshes:
            stages = stages_of(mesh, options.config)
            is_late = bool(self.standings.found) and not self._has_time()
            is_settled = len(depths) >= _PIPELINE_DEPTHS or self._shallower_was_slower()
            if is_late or (stages not in depths and is_settled):
                break
            if self.traces.heaviest_stage(mesh, options) is None:
                continue
            pipelined = self._with_microbatches(mesh, options)
            steps = pipelined.microbatches
            if self.options.config.pp_config or steps > 1:
                depths.add(stages)
                least = min((c.costs.compute_seconds for c in self.standings.found), default=0)
                if least * (steps + stages - 1) / steps * _WORTHWHILE < self.standings.to_beat:
                    self._try_settings(pipelined, [mesh])

    def _shallower_was_slower(self) -> bool:
        """Return whether some plan fits, and the last depth tried lost to the one before it."""
        fastest: dict[int, float] = {}
        for each in self.standings.found:
            if each.stages > 1 and not self.options.config.pp_config:
                fastest[each.stages] = min(each.seconds, fastest.get(each.stages, math.inf))
        shallow_first = [fastest[stages] for stages in sorted(fastest)]
        is_slower = len(fastest) > 1 and shallow_first[0] > shallow_first[1]
        return is_slower and self.standings.has_fit

    def _with_microbatches(self, mesh: ProcessMesh, options: StepOptions) -> StepOptions:
        """Take as many microbatches as leave each replica a row, while that shrinks the bubble."""
        assert options.config.pp_config is not None
        if not options.is_open("microbatches"):
            return options
        rows, stages = self.traces.example.rows, stages_of(mesh, options.config)
        data = options.config.dp_config.mesh_dim if options.config.dp_config else "dp"
        replicas = mesh.get_dim_size(data) if data in mesh.dim_names else 1
        most = min(rows // replicas, _MICROBATCHES_PER_STAGE * stages)
        multiple = stages if options.config.pp_config.vpp_degree > 1 else 1
        count = max((k for k in divisors(rows) if k <= most and k % multiple == 0), default=1)
        return options.replace(microbatches=count if self._may_accumulate(count) else 1)

    def _record(self, best: Candidate, plan: Plan) -> Search:
        gap = best.solution.gap if best.solution else 0
        if self.timed_out:
            priced = self.standings.found + self.standings.fallbacks
            gap = max(gap, 1 - min(c.costs.compute_seconds for c in priced) / best.seconds)
        others = verdict.alternatives(best, plan, self.standings.runners_up(best), self.usable)
        figures = (self.solve_seconds, gap, self.timed_out)
        return Search(self.budget.limit, others, *figures, self.advice, best.kind)

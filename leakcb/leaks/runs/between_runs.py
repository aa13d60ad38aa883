"""Growth from one run of a process to the next, as when each fold's model is kept."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from leakcb.code import code_reading
from leakcb.code.code_reading import Program
from leakcb.code.source import Sources
from leakcb.heap import survivors, tree
from leakcb.heap.roots import find_roots
from leakcb.heap.walk import Walk, paused
from leakcb.leaks import thresholds, wording
from leakcb.leaks.holders import advising, kinds
from leakcb.leaks.holders import groups as holder_groups
from leakcb.leaks.holders.groups import HolderGroup
from leakcb.leaks.holders.locator import Locator, stored_value
from leakcb.leaks.holders.path_history import PathHistory
from leakcb.leaks.runs.earlier_models import EarlierModels, Keeper, Kept
from leakcb.model.advice import Advice
from leakcb.model.evidence import Behaviour, Evidence, ExpectedEnd
from leakcb.model.findings import Location
from leakcb.model.gauges import Memory
from leakcb.model.position import Position
from leakcb.model.sizes import MIB, format_bytes
from leakcb.support import pause

_MOST_HOLDERS = 4
# A holder that gains more items than this in a run gains them by the step, which the run's own inspections judge.
_FEW_ITEMS = 4
# Growth without a holder must show in this many runs in a row, each by this much. Warm-up rarely lasts for three.
_UNKNOWN_RISES, _UNKNOWN_SIZE = 4, 16 * MIB


@dataclass(frozen=True)
class RunGrowth:
    """Evidence whose rates are by the run, and whose `steps` are runs."""

    evidence: Evidence
    by_the_run: bool = True
    """False if it also grows within a run."""


class BetweenRuns:
    """Compares the first steps of runs of the same name. It keeps numbers and weak references."""

    def __init__(self) -> None:
        self._locator, self._models, self._runs = Locator(), EarlierModels(), itertools.count(1)
        self._paths: dict[str, PathHistory] = defaultdict(PathHistory)
        self._unwalked: dict[tuple[str, Memory], list[float]] = defaultdict(list)

    def examine(
        self, name: str, number: int, seeds: Mapping[str, object], levels: Mapping[Memory, float]
    ) -> list[RunGrowth]:
        """`number` counts the runs of this name, and `levels` are the bytes in use now."""
        with pause.limited(), paused():
            roots = find_roots(seeds)
            walk = Walk(roots)
            program = Program(roots, walk, Sources(walk.files))
            kept = self._models.examine(program, seeds, next(self._runs))
            found = [growth for keeper, each in kept.items() if (growth := _unmeant(keeper, each))]
            blamed = {growth.evidence.root for growth in found if growth.evidence.behaviour.never_intended}
            groups = holder_groups.gather(self._paths[name].update(walk, Position(number)))
            found += self._holders(program, [each for each in groups if each.lead.path[0] not in blamed])
            rises = self._rises(name, walk, levels)
        if found:
            return found
        return [*_unknown(rises), *_first_kept(kept)]

    def _holders(self, program: Program, groups: list[HolderGroup]) -> Iterator[RunGrowth]:
        for group in groups[:_MOST_HOLDERS]:
            lead, rise = group.lead, group.lead.rise
            if not lead.node.items or rise.replaced:
                continue
            if growth := self._graphs(program, group):
                yield growth
                continue
            if group.size < thresholds.LEAST_SIZE:
                continue
            cause = kinds.cause_of(group)
            # A study's own notes on its trials take a few KiB each, and are no reason to speak.
            if cause == "python_objects" and group.size / rise.steps < thresholds.LEAST_SIZE:
                continue
            usage, where = self._locator.locate(program, group)
            if usage.bounded or holder_groups.declared_bound(lead):
                continue
            evidence = Evidence(
                *(group.keys, cause, {memory: size / rise.steps for memory, size in group.sizes.items()}),
                *(Position(0), rise.last.at.step - 1 if rise.first.size else rise.steps),
                holder=group.holder(),
                alias=group.full_path,
                location=where,
                contents=holder_groups.contents(group, cause),
                advice=_advice(group, where),
            )
            yield RunGrowth(evidence, rise.rate <= _FEW_ITEMS)

    def _graphs(self, program: Program, group: HolderGroup) -> RunGrowth | None:
        """A run's last loss takes a few bytes, but its graph keeps the parameters of a model that is otherwise gone."""
        lead, rise = group.lead, group.lead.rise
        if group.change.get(tree.GRAPHS, 0) < rise.steps or rise.rate > _FEW_ITEMS:
            return None
        found = (
            (path, survivors.bytes_in_graph(node.graph, program.walk))
            for path, node in lead.node.descendants(lead.path)
            if node.graph is not None
        )
        path, sizes = max(
            itertools.islice(found, _FEW_ITEMS), key=lambda pair: pair[1].total(), default=((), Counter())
        )
        if sizes.total() < max(thresholds.LEAST_SIZE, group.size / rise.steps):
            return None
        usage, where = self._locator.locate(program, group, kind=kinds.GRAPHS)
        if usage.bounded or holder_groups.declared_bound(lead):
            return None
        runs = rise.last.at.step - 1 if rise.first.size else rise.steps
        name = advising.as_typed(lead.path, lead.nodes, where.source if where else "")
        evidence = Evidence(
            *(group.keys, "autograd_graph", {Memory(memory): size for memory, size in sizes.items()}),
            *(Position(0), runs),
            behaviour=Behaviour(never_intended=True),
            holder=tree.render(path, program.walk.top.along(path)),
            alias=group.full_path,
            location=where,
            contents=f"the graphs of {runs} earlier runs, {format_bytes(runs * sizes.total())}",
            advice=Advice(
                wording.GRAPHS_OF_RUNS, name, stored_value(where) if path == (*lead.path, tree.EVERY) else ""
            ),
        )
        return RunGrowth(evidence)

    def _rises(self, name: str, walk: Walk, levels: Mapping[Memory, float]) -> dict[Memory, list[float]]:
        """By how much the memory outside the user's variables has changed in each of the last runs."""
        walked, rises = tree.bytes_by_memory(walk.top.total), {}
        for memory, level in levels.items():
            series = self._unwalked[name, memory]
            series[:] = [*series[-_UNKNOWN_RISES:], level - walked.get(memory, 0)]
            rises[memory] = [after - before for before, after in itertools.pairwise(series)]
        return rises


def _advice(group: HolderGroup, where: Location | None) -> Advice:
    """A study or a launcher that keeps each run's result cannot be replaced or emptied, so it must be given less."""
    advice, root = advising.for_holder(group, kinds.TENSORS, wording.KEPT_BY_RUNS, where), group.lead.path[0]
    has_own_fix = group.known or (root.library and not root.scope) or group.lead.rise.rate > _FEW_ITEMS
    return advice if has_own_fix else replace(advice, repair=wording.KEPT_BY_RUNS)


def _unmeant(keeper: Keeper, kept: Kept) -> RunGrowth | None:
    if keeper.advice is None or kept.sizes.total() < thresholds.LEAST_SIZE:
        return None
    runs = len(kept.runs)
    # A framework's own garbage goes at the next full collection, so it matters only if memory may run out first.
    behaviour = (
        Behaviour(expected_end=ExpectedEnd(firm=True))
        if keeper.advice.wording is wording.RUNS_UNCOLLECTED
        else Behaviour(never_intended=True)
    )
    whose = "an earlier run" if runs == 1 else f"{runs} earlier runs"
    return RunGrowth(
        Evidence(
            *(keeper.keys | {f"earlier runs in {keeper.holder}"}, keeper.cause, _by_the_run(kept), Position(0), runs),
            behaviour=behaviour,
            holder=keeper.holder,
            location=keeper.location,
            contents=f"the {' and '.join(sorted(kept.classes))} of {whose}, {format_bytes(kept.sizes.total())}",
            advice=keeper.advice,
            root=keeper.root,
        )
    )


def _by_the_run(kept: Kept) -> dict[Memory, float]:
    return {Memory(memory): size / len(kept.runs) for memory, size in kept.sizes.items()}


def _unknown(rises: Mapping[Memory, list[float]]) -> Iterator[RunGrowth]:
    for memory, each in rises.items():
        if len(each) >= _UNKNOWN_RISES and min(each) >= _UNKNOWN_SIZE:
            rates, keys = {memory: sum(each) / len(each)}, frozenset([f"earlier runs on {memory}"])
            yield RunGrowth(
                Evidence(keys, "unknown", rates, Position(0), len(each), advice=Advice(wording.UNEXPLAINED_RUNS))
            )


def _first_kept(kept: Mapping[Keeper, Kept]) -> Iterator[RunGrowth]:
    """A collection that has only just got its first models. That matters only if the next ones will not fit."""
    for keeper, each in kept.items():
        if keeper.advice is None and keeper.root and tree.EVERY in (keeper.holder or "") and each.sizes.total():
            runs, size = len(each.runs), format_bytes(each.sizes.total())
            yield RunGrowth(
                Evidence(
                    *(frozenset([repr((keeper.root,))]), keeper.cause, _by_the_run(each), Position(0), runs),
                    behaviour=Behaviour(expected_end=ExpectedEnd(firm=True)),
                    holder=keeper.holder,
                    location=keeper.location,
                    contents=f"the {' and '.join(sorted(each.classes))} of earlier runs, {size}",
                    advice=Advice(wording.KEPT_BY_RUNS, code_reading.word(keeper.root)),
                )
            )

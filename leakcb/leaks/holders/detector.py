"""A variable or container of the user's that grows: what piles up in it, on which line, and how it behaves."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch.utils.data import Dataset

from leakcb.code import code_reading
from leakcb.heap import tree
from leakcb.heap.objects import is_a, of_class
from leakcb.leaks import thresholds
from leakcb.leaks.catalogue import advice as owners
from leakcb.leaks.holders import kinds, occupancy, optimizer_state
from leakcb.leaks.holders.behaviour import NO_GRAD, Holder, behaviour_of
from leakcb.leaks.holders.bound_check import BoundCheck
from leakcb.leaks.holders.groups import HolderGroup, contents, declared_bound
from leakcb.leaks.holders.locator import Locator
from leakcb.leaks.inspection import Detector, Inspection
from leakcb.model.evidence import Evidence
from leakcb.model.gauges import HANDLES, HOST, SHARED_MEMORY, Memory

_MOST_HOLDERS = 16
# A walk reads a sample of a container with more items than this.
_SAMPLED_ITEMS = 64
# A sampled size that is this many times what the gauges show is wrong.
_OVERSTATED = 1.5
# These matter by their number, whatever their size.
_COUNTED = ("hook_accumulation", "handles")
_UNMEASURED = (tree.GRAPHS, tree.OPAQUE, tree.ERRORS, tree.HANDLES)


class Holders(Detector):
    """Gives evidence for every group that grows, so that later detectors know how much is accounted for."""

    def __init__(self) -> None:
        self._locator, self._occupancy = Locator(), occupancy.Occupancy()
        self._bounds = BoundCheck()
        self._recurring: dict[tree.Path, Evidence] = {}
        """Faults that are cleared at a boundary and then begin again."""

    def examine(self, inspection: Inspection) -> list[Evidence]:
        groups = [each for each in inspection.groups[:_MOST_HOLDERS] if not _is_compilers(inspection, each)]
        kind_by_path = {group.lead.path: kinds.kind_of(group, inspection.at) for group in groups}
        shares = self._occupancy.graph_shares([each for each in groups if kind_by_path[each.lead.path] is kinds.GRAPHS])
        found = [
            self._evidence(inspection, group, kind_by_path[group.lead.path], shares.get(group.lead.path, 0))
            for group in groups
        ]
        filled = {path for path, node in inspection.walk.top.descendants() if node.items} if self._recurring else set()
        certain = {key for each in found if each.significant and each.behaviour.never_intended for key in each.keys}
        again = [each for path, each in self._recurring.items() if path in filled and not each.keys & certain]
        return again + [each for each in found if not any(each.keys & other.keys for other in again)]

    def _evidence(self, inspection: Inspection, group: HolderGroup, kind: kinds.HolderKind, share: float) -> Evidence:
        lead, rise, cause = group.lead, group.lead.rise, kinds.cause_of(group, kind)
        sizes = occupancy.sizes(inspection, group, share)
        size = sum(size for memory, size in sizes.items() if memory != SHARED_MEMORY)
        if cause == "handles":
            sizes[HANDLES] = group.change[tree.HANDLES]
        evidence = Evidence(
            group.keys,
            cause,
            {memory: each / rise.steps for memory, each in sizes.items()},
            rise.first.at,
            rise.steps,
            significant=False,
            holder=group.holder(),
            alias="".join([lead.path[0].text, *lead.path[1:]]),
            trains=rise.trains,
            root=lead.path[0],
        )
        if (_is_model_state(inspection, group) and not group.known) or not _is_worth_following(
            group, cause, size, inspection.scale
        ):
            return evidence
        usage, where = self._locator.locate(inspection, group, inspection.lines.seen(lead.path), kind)
        unmeasured = any(group.change.get(key, 0) > 0 for key in _UNMEASURED)
        evidence = dataclasses.replace(evidence, location=where, unmeasured=unmeasured)
        users = code_reading.owned_by_user(lead.path, lead.nodes)
        is_linked_list = not lead.by_items and bool(lead.node.children)
        # A list that is only ever added to may still be swapped for a copy, as a metric's is in `forward`.
        gathers = usage.joins or group.known or (lead.by_items and usage.sites and not usage.removals)
        if users and rise.replaced and not gathers and not is_linked_list:
            return evidence  # it is each step's own data, which gets larger as images or sequences do
        bound_status = self._bounds.bound_status(inspection, lead, usage)
        holder = Holder(
            kind,
            usage,
            bound_status,
            rise,
            rising_floors=sum(point.at.step > rise.first.at.step for point in lead.series.floors),
            size=size,
            items=lead.node.items / lead.node.count if lead.by_items else 0,
            bound=None if usage.fills else declared_bound(lead),
            users=users,
            in_dataset=any(_is_dataset(node.owner) for node in lead.nodes),
            known=group.known.entry.growth if group.known else None,
            in_library_call=lead.path[0].library and lead.path[0].scope is not None,
            traced=inspection.lines.line(lead.path) is not None,
        )
        behaviour, advice = behaviour_of(holder, inspection)
        behaviour = owners.known_behaviour(group, behaviour, inspection.run_length)
        if advice == NO_GRAD:
            advice = owners.for_graphs(advice, rise.first.at, inspection.at)
        expected = bool(behaviour.expected_end and behaviour.expected_end.firm)
        if not expected and not rise.replaced:
            inspection.lines.request_length(lead.path, lead.node.example, inspection.walk.reader)
        significant = (rise.rises >= thresholds.LEAST_RISES or inspection.urgent) and _is_enough(
            inspection, group, evidence, size
        )
        inspection.pending |= bound_status.pending or (not significant and not expected)
        sampled = cause not in _COUNTED and (inspection.walk.cut_short or lead.node.items > _SAMPLED_ITEMS)
        evidence = dataclasses.replace(
            evidence,
            cause="compile_cache" if usage.keyed_by_shape and kind.cause is None else cause,
            behaviour=behaviour,
            sizes=tuple((point.at.step, tree.all_bytes(point.tally)) for point in lead.series.points),
            significant=significant,
            rates=_within_gauges(inspection, group, evidence) if sampled else evidence.rates,
            contents=contents(group, cause) + (" (estimated from a sample)" if sampled else ""),
            advice=owners.for_holder(group, kind, advice, where),
        )
        wasteful = cause in ("autograd_graph", "view_pins_storage") and advice == kind.advice
        if significant and behaviour.never_intended and bound_status.cleared and wasteful:
            self._recurring[lead.path] = evidence
        return evidence


def _is_dataset(owner: Any) -> bool:
    """A cached method belongs to the class."""
    return Dataset in of_class(owner if is_a(owner, type) else type(owner), "__mro__")


def _is_model_state(inspection: Inspection, group: HolderGroup) -> bool:
    """Optimizer state appears lazily, and layers may be added or unfrozen as training goes."""
    lead, nodes = group.lead, group.lead.nodes
    optimizers = [node.owner for node in nodes if is_a(node.owner, torch.optim.Optimizer)]
    if optimizers and "hooks" not in str(lead.path[-1]):
        reader, users = inspection.walk.reader, tree.is_users(nodes[-1].owner) and lead.path[-1] != ".state"
        return not users and optimizer_state.is_explained(reader, lead, optimizers[-1])
    if lead.path[-1] == ".grad" and is_a(lead.node.example, torch.Tensor):
        return optimizer_state.fits_in_dense(lead)
    return is_a(nodes[-1].example, torch.nn.Module) and any(key[1:] == (tree.PARAMETERS,) for key in group.change)


def _is_compilers(inspection: Inspection, group: HolderGroup) -> bool:
    """Each compilation leaves entries in many of torch's registries. That is one fault, which has its own detector."""
    lead = group.lead
    return lead.path[0].library and inspection.at.change_since(lead.rise.first.at, HOST.compilations) >= 2


def _is_worth_following(group: HolderGroup, cause: str, size: float, scale: float) -> bool:
    rise = group.lead.rise
    if cause in _COUNTED or (group.change.get(tree.OPAQUE, 0) > 0 and size > max(group.size, thresholds.RARE_SIZE)):
        return True
    lists = min(thresholds.MANY_LISTS, sum(each.node.count for each in group.paths))
    heaviest = size / lists if cause == "python_objects" else size
    if heaviest / rise.steps >= thresholds.LEAST_RATE:
        return size >= thresholds.WORTH_FOLLOWING * scale
    return size >= thresholds.RARE_SIZE and group.lead.by_items and heaviest / rise.size >= thresholds.RARE_ITEM_SIZE


def _is_enough(inspection: Inspection, group: HolderGroup, evidence: Evidence, size: float) -> bool:
    rise = group.lead.rise
    over_epochs = rise.epochs >= thresholds.EPOCHS_OUTLIVED_IF_UNSURE
    if evidence.cause == "hook_accumulation":
        over_epochs = rise.epochs >= thresholds.HOOKS_OVER_EPOCHS
        return rise.size / rise.last.count >= (thresholds.HOOKS_OVER_EPOCHS if over_epochs else thresholds.HOOKS)
    if evidence.cause == "handles":
        least = thresholds.HANDLES_OVER_EPOCHS if over_epochs else thresholds.HANDLES
        return group.change[tree.HANDLES] >= least or group.change.get(tree.SHARED, 0) >= thresholds.RARE_SIZE
    claimed, shown = evidence.rates[evidence.largest_memory] * rise.steps, _shown(inspection, group, evidence)
    return size >= thresholds.LEAST_SIZE * inspection.scale and shown >= thresholds.GAUGE_SHARE * claimed


def _within_gauges(inspection: Inspection, group: HolderGroup, evidence: Evidence) -> Mapping[Memory, float]:
    """A sample counts what the elements share once for each of them."""
    memory = evidence.largest_memory
    rate = _shown(inspection, group, evidence) / group.lead.rise.steps
    return {**evidence.rates, memory: rate} if 0 < rate < evidence.rates[memory] / _OVERSTATED else evidence.rates


def _shown(inspection: Inspection, group: HolderGroup, evidence: Evidence) -> float:
    """The growth that the process's own gauges show in the holder's memory."""
    rise, series, memory, at = group.lead.rise, group.lead.series, evidence.largest_memory, inspection.at
    gauges = [gauge for gauge in memory.live if gauge in at.readings]
    if group.change.get(tree.HANDLES):
        gauges.append(HOST.mapped_files)
    earlier = [point.at for point in (*series.points, *series.floors) if point.at.step >= rise.first.at.step]
    changes = (at.change_since(each, gauge) for gauge in gauges for each in earlier)
    return max(changes, default=evidence.rates[memory] * rise.steps)

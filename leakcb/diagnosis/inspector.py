"""Runs one look at the heap: a walk, then each kind of explanation in turn."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

from leakcb.detection.curves import Curves
from leakcb.detection.series import Position
from leakcb.diagnosis import holders
from leakcb.diagnosis.chains import Chains
from leakcb.diagnosis.footprint import Footprint
from leakcb.diagnosis.holder_groups import gather
from leakcb.diagnosis.kernel_caches import GraphCache
from leakcb.diagnosis.path_history import PathHistory
from leakcb.diagnosis.suspects import Inspection, RunLength, Suspect, merge
from leakcb.diagnosis.unattributed import Unattributed
from leakcb.diagnosis.workers import Workers
from leakcb.heap import search, tree
from leakcb.heap.census import largest_holders
from leakcb.heap.roots import find_roots
from leakcb.heap.walk import Walk, paused
from leakcb.probes.devices.history import History
from leakcb.support import torch_private
from leakcb.usage.line_finder import LineFinder
from leakcb.usage.source import Sources, remember

_WORTH_FINDING = 1 << 18
_MOST_HISTORY_LOOKS = 40


class Inspector:
    def __init__(self, ignore: Sequence[str], scale: float = 1.0, *, snapshots: bool = False) -> None:
        """`snapshots` is whether the policy takes any, as those should show which lines allocated the growth."""
        self._scale, self._snapshots = scale, snapshots
        self._history_looks = 0
        self._graph_cache = GraphCache()
        self.watching = LineFinder()
        self.history = History()
        self._tracks = PathHistory()
        self._holders = holders.Holders(ignore, self.watching)
        self._chains = Chains(self._holders)
        self._unheld = Unattributed(self.watching, self.history)
        self._footprint = Footprint(self._holders, self.watching)
        self._workers = Workers(self._holders)
        self._nameless = False
        self.pending = False
        """Whether a few more looks will settle something."""
        self.search_seconds = 0.0
        self._roots: list[str] = []
        self.largest: list[dict[str, object]] = []

    def look(
        self,
        at: Position,
        plan: RunLength,
        curves: Curves,
        seeds: Mapping[str, object],
        *,
        urgent: bool,
        final: bool = False,
    ) -> list[Suspect]:
        with paused():
            roots = find_roots(seeds)
            roots.later += self._unheld.registries.roots() if self._unheld.registries else []
            nameless = search.nameless_iterators(search.newest_objects()) if self._unheld.deep or self._nameless else []
            roots.later += nameless
            walk = Walk(roots)
            remember([*(scope.file for scope in roots.callers), *walk.files])
            # The search is slow, so it is repeated only while it finds something that has no other name.
            tops = (walk.top.children.get(name) for name, _ in nameless)
            self._nameless = any(node and tree.all_bytes(node.total) > _WORTH_FINDING for node in tops)
            at = dataclasses.replace(at, readings={**at.readings, **_own_readings(walk, curves)})
            look = Inspection(roots, walk, Sources(walk.files), at, plan, curves, urgent, final, self._scale)
            piles = gather(self._tracks.update(walk, at, final=final))
            found = self._holders.suspects(look, piles)
            found += self._chains.suspects(look, piles)
            found += self._unheld.suspects(look, list(found))
            found += self._footprint.suspects(look, piles, list(found))
            found += self._workers.suspects(look)
            found += self._graph_cache.suspects(look)
            self._steer_history(look, found)
            self.pending, self.search_seconds = look.pending, look.search_seconds
            self._roots = [repr(name) for name, _ in roots.first + roots.later if name.scope] if final else []
            self.largest = largest_holders(
                walk, [(s.holder, s.memory, s.size) for s in found if s.cause == "autograd_graph" and s.holder]
            )
        return merge(found)

    def could_see(self, suspect: Suspect) -> bool:
        """Whether the final look could still measure it."""
        if suspect.root is None:
            return False
        return suspect.root.scope is None or repr(suspect.root) in self._roots

    def close(self) -> None:
        self.watching.poll(0, stop=True)
        self.history.close()

    def _steer_history(self, look: Inspection, found: list[Suspect]) -> None:
        """Record the allocator's stacks while growth on a device has no explanation, and for a few looks at most."""
        growing = [m for m in look.curves.memories() if m.startswith("cuda") and look.curves.recent_growth(m, rises=4)]
        settled = [each for each in found if each.verdict != "harmless" or not look.pending]
        unexplained = any(not any(memory in each.rates for each in settled) for memory in growing)
        wanted = self._unheld.wants_stacks or (self._snapshots and unexplained)
        self._history_looks += wanted
        self.history.need("stacks", wanted and self._history_looks <= _MOST_HISTORY_LOOKS and not look.final)
        look.pending |= self.history.running


def _own_readings(walk: Walk, curves: Curves) -> dict[str, float]:
    sizes = tree.bytes_by_memory(walk.top.total)
    readings = {f"{memory}/walked": sizes.get(memory, 0) for memory in ("host", *curves.memories())}
    readings["graph_nodes"] = torch_private.next_sequence_number()
    readings["compilations"] = torch_private.compilations()
    return readings

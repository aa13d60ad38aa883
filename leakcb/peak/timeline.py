"""Replays a recording, to find the peak and the allocations that were alive at it.

The profiler gives each free's size but not its address, so a free is matched with a recent allocation of that size.
That leaves the total exact, and can swap two tensors of one size between neighbouring modules.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from leakcb.model.sizes import MIB
from leakcb.peak.recording import MARK, InModule, Mark, OnLine, Recording

FORWARD = "forward"
BACKWARD = "backward"
UPDATE = "update"
_PHASES = {"autograd::engine::evaluate_function": BACKWARD, "Optimizer.step#": UPDATE}
_COMPILED = ("Torch-Compiled Region", "CompiledFunction")
# CUDA's allocator rounds a request up to this, and leaves a large block whole if less than a MiB would remain.
_BLOCK = 512


@dataclass(eq=False, slots=True)
class Allocation:
    """`made` and `freed` are positions among the events."""

    size: int
    made: int
    phase: str
    module: InModule | None
    line: OnLine | None
    freed: float = math.inf
    freed_in: str = ""


def fits(size: int, block: int, *, on_device: bool) -> bool:
    """Whether a storage of this size could be in that block."""
    if not on_device:
        return size == block
    left_whole = MIB if size > MIB else 0
    return size <= block < size + left_whole + _BLOCK


class Timeline:
    """`earlier` has the size of each storage that was there before the call, by its key."""

    def __init__(self, recording: Recording, earlier: Mapping[int, int], *, on_device: bool) -> None:
        self.allocations: list[Allocation] = []
        self.rise = 0
        """How far the peak lay above the start."""
        self.peak_at = -1
        self.has_compiled_code = recording.met_compiled_code
        self.peak_line: OnLine | None = None
        self._earlier = earlier
        self._on_device = on_device
        self._freed_earlier: dict[int, int] = {}
        self._alive: dict[int, list[Allocation]] = {}
        self._level = 0
        self._just_freed = 0
        """The size of an earlier storage whose freeing has been counted, and which the profiler may report too."""
        self._module: InModule | None = None
        self._line: OnLine | None = None
        self._phases: list[tuple[int, str]] = []
        for index, (name, handle, on_host, on_gpu) in enumerate(recording.events):
            size = on_gpu if on_device else on_host
            if size > 0:
                self._allocate(size, index)
            elif size < 0:
                self._free(-size, index)
            elif name.startswith(MARK):
                self._note(recording.marks[int(name.removeprefix(MARK))], index)
            elif name or handle:
                self._range(name, handle)

    def at_peak(self) -> list[Allocation]:
        return [each for each in self.allocations if each.made <= self.peak_at < each.freed]

    def was_alive_at_peak(self, key: int) -> bool:
        return self._freed_earlier.get(key, math.inf) > self.peak_at

    @property
    def _phase(self) -> str:
        return self._phases[-1][1] if self._phases else FORWARD

    def _range(self, name: str, handle: int) -> None:
        """The start of one of the profiler's ranges, or without a name, its end."""
        if not name and self._phases and self._phases[-1][0] == handle:
            self._phases.pop()
        self._phases += [(handle, phase) for prefix, phase in _PHASES.items() if name.startswith(prefix)]
        self.has_compiled_code |= name.startswith(_COMPILED)

    def _note(self, mark: Mark, index: int) -> None:
        if mark is None or isinstance(mark, InModule):
            self._module = mark
        elif isinstance(mark, OnLine):
            self._line = mark if mark.line[1] else self._line
        elif size := self._earlier.get(mark.key):
            self._freed_earlier[mark.key] = index
            self._just_freed = size
            self._level -= size

    def _allocate(self, size: int, index: int) -> None:
        allocation = Allocation(size, made=index, phase=self._phase, module=self._module, line=self._line)
        self.allocations.append(allocation)
        self._alive.setdefault(size, []).append(allocation)
        self._level += size
        self._just_freed = 0
        if self._level > self.rise:
            self.rise = self._level
            self.peak_at = index
            self.peak_line = self._line

    def _free(self, size: int, index: int) -> None:
        just_freed = self._just_freed
        self._just_freed = 0
        if just_freed and fits(just_freed, size, on_device=self._on_device):
            self._level -= size - just_freed
        elif alike := self._alive.get(size):
            # What an operator has just made outlives the operand of the same size, which is freed right after.
            newest_is_result = len(alike) > 1 and alike[-1] is self.allocations[-1] and self._phase != UPDATE
            allocation = alike.pop(-2 if newest_is_result else -1)
            allocation.freed = index
            allocation.freed_in = self._phase
            self._level -= size
        elif self._on_device:  # It was there before, in no variable that was found.
            self._level -= size

"""The CUDA allocator's own record of allocations, which leakcb borrows for a few steps at a time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

from leakcb.support import cuda_private

Purpose = Literal["peak", "stacks"]
# Enough for a step of a large model. An entry takes about 200 bytes, or kilobytes with its stack.
_ENTRIES, _ENTRIES_WITH_STACKS = 40_000, 10_000


class History:
    """Records while some purpose needs it. A recording of the user's, begun before or meanwhile, is left alone."""

    def __init__(self) -> None:
        self._purposes: set[Purpose] = set()
        self._unhook: Callable[[], None] | None = None
        self._ran = False

    @property
    def running(self) -> bool:
        return self._unhook is not None

    def has_run(self) -> bool:
        """Whether it has recorded since this was last asked. Recording takes host memory, which is no leak."""
        ran, self._ran = self._ran, False
        return ran or self.running

    def need(self, purpose: Purpose, needed: bool) -> None:
        had_stacks = "stacks" in self._purposes
        if needed:
            self._purposes.add(purpose)
        else:
            self._purposes.discard(purpose)
        stacks = "stacks" in self._purposes
        if self.running and self._purposes and stacks == had_stacks:
            return
        self._stop()
        if not self._purposes or cuda_private.history_is_on():
            return
        if cuda_private.set_history(_ENTRIES_WITH_STACKS if stacks else _ENTRIES, stacks=stacks):
            self._unhook = cuda_private.before_history_changes(self._stop)

    def close(self) -> None:
        self._purposes = set()
        self._stop()

    def height(self, index: int) -> int | None:
        """How far the recorded allocations on a device rose above their present level. None without a recording."""
        if not self.running:
            return None
        traces = (cuda_private.snapshot() or {}).get("device_traces", ())
        if index >= len(traces) or not traces[index]:
            return None
        level = highest = 0
        for entry in reversed(traces[index]):  # Going back in time undoes each allocation and each free.
            level += {"alloc": -1, "free_requested": 1}.get(entry["action"], 0) * entry.get("size", 0)
            highest = max(highest, level)
        return highest

    def _stop(self) -> None:
        unhook, self._unhook = self._unhook, None
        if unhook:
            unhook()
            cuda_private.set_history(0)
            self._ran = True

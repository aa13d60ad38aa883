"""`empty_cache` collects garbage, empties the devices' caches and trims the host's heap."""

from __future__ import annotations

import gc
import math
from collections.abc import Mapping
from typing import Any

from leakcb.model.findings import format_duration, place
from leakcb.model.gauges import HOST
from leakcb.model.sizes import format_bytes
from leakcb.policy.actions.base import ActionContext, BuiltIn
from leakcb.probes import malloc

# Regaining less than this share of the limit does not help.
_USEFUL_SHARE = 0.01
_LONGEST_BACKOFF = 64


class EmptyCache(BuiltIn):
    """Each time that it does not help, it waits twice as long for the next try."""

    repeats = True
    _next_time = -math.inf
    _backoff = 1

    def run(self, context: ActionContext, options: Mapping[str, Any]) -> str | None:
        if self.clock.now() < self._next_time:
            return None
        before = self.sampler.read()
        gc.collect()
        for device in self.sampler.devices.values():
            device.empty_cache()
        malloc.trim_heap()
        after = self.sampler.read()
        amounts = []
        helped = False
        for memory in [HOST, *self.sampler.devices]:
            if memory.used not in after:
                continue
            held = memory.reserved if memory.reserved in after else memory.used
            amounts.append(f"{format_bytes(max(0, before[held] - after[held]))} {place(memory)}")
            # A device's cache refills at the next step, so only what the allocator could not reuse is a gain.
            gain = before[memory.used] - after[memory.used]
            helped |= gain >= _USEFUL_SHARE * after.get(memory.limit, before[memory.used])
        text = f"empty_cache regained {', '.join(amounts)}"
        pause = options["cooldown"]
        if helped:
            self._backoff = 1
        else:
            self._backoff = min(_LONGEST_BACKOFF, 2 * self._backoff)
            pause = max(1.0, pause) * self._backoff
            text += f"; the rest is in use, so the next try waits {format_duration(pause)}"
        self._next_time = self.clock.now() + pause
        return text

"""Adds up the host memory of the ranks on one machine, since they share its limit."""

from __future__ import annotations

import socket

from leakcb.cluster.attempts import AttemptStore
from leakcb.model.sizes import MIB

# One counter in the store has both sums, so that one request updates and fetches them. It holds the MiB in use times
# `_RATES`, plus the bytes per step, which are capped so that 64 ranks cannot carry over into the MiB.
_RATES = 1 << 36
_MAX_RATE = _RATES // 64


class HostTotals:
    def __init__(self, keys: AttemptStore) -> None:
        self.own = (0.0, 0.0)
        """This rank's host bytes and their growth per step."""
        self.neighbours = (0.0, 0.0)
        """The same, summed over the other ranks on this host."""
        self._keys = keys
        self._name = f"host/{socket.gethostname()}"
        self._published = 0

    def publish(self) -> None:
        """Send `own` and fetch `neighbours`. It waits for the store, so call it on the store's thread."""
        used, rate = self.own
        own = round(used / MIB) * _RATES + min(max(0, round(rate)), _MAX_RATE)
        change = own - self._published
        self._published = own
        total = self._keys.add(self._name, change) if change else self._keys.count(self._name)
        mebibytes, rates = divmod(max(0, total - own), _RATES)
        self.neighbours = (mebibytes * MIB, rates)

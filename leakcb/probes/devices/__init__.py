"""One class for each kind of device. Nothing here starts a device, waits for one or resets its peak statistics."""

from __future__ import annotations

import torch

from leakcb.probes.devices.base import Device
from leakcb.probes.devices.cuda import Cuda
from leakcb.probes.devices.mps import Mps
from leakcb.probes.devices.xpu import Xpu
from leakcb.probes.limits import Room

__all__ = ["KINDS", "Device", "room"]

KINDS: dict[str, type[Device]] = {"cuda": Cuda, "xpu": Xpu, "mps": Mps}


def room(device: torch.device) -> Room | None:
    """What a device that is in use can still hand out; None where that cannot be told."""
    kind = KINDS.get(device.type)
    return kind.of(device).room() if kind else None

"""One class for each kind of device. Nothing here starts a device, waits for one or resets its peak statistics."""

from __future__ import annotations

import importlib

import torch

from leakcb.model.gauges import DEVICE_KINDS
from leakcb.probes.devices.base import Device
from leakcb.probes.limits import Room

__all__ = ["KINDS", "Device", "room"]

KINDS: dict[str, type[Device]] = {kind: importlib.import_module(f"{__name__}.{kind}").DEVICE for kind in DEVICE_KINDS}


def room(device: torch.device) -> Room | None:
    """What a device that is in use can still hand out; None where that cannot be told."""
    kind = KINDS.get(device.type)
    return kind.of(device).room() if kind else None

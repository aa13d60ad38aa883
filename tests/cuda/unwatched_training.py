"""Trains a ResNet and never mentions leakcb: `unwatched_training.py KIND`, where KIND is a class in leaks.py."""

import sys

import leaks
import torch
from device import Meter, leave_free
from models import images, resnet, to_device
from torch.utils.data import DataLoader

leave_free(4)
model, extra, meter = resnet(), getattr(leaks, sys.argv[1])(), Meter()
optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)
try:
    for _ in range(5):
        for batch in DataLoader(range(12), collate_fn=lambda _: images()):
            meter.step()
            batch = to_device(batch)
            output = model(**batch)
            extra(model, batch, output)
            output["loss"].backward()
            optimizer.step()
            optimizer.zero_grad()
finally:
    print(f"The allocator grew by {meter.bytes_per_step:.0f} bytes per step.")

"""Lazy iteration: find the first spike among 30 million readings.

`for reading in readings` would build all 30 million rows, about 18 GiB of them, before looking at the first.
"""

import torch

from leakcb import iter_rows

readings = torch.zeros(30_000_000)
readings[12_345] = 9.0

for index, reading in enumerate(iter_rows(readings)):
    if reading > 5:
        print(f"first spike at {index:,}")
        break

"""Early release: free an argument that the caller still names, where `del` would do nothing."""

import torch

from leakcb import release


def summarise(volume):
    profile = volume.mean((1, 2))
    corner = volume[0, 0]
    try:
        release(volume)
    except RuntimeError as error:
        print(error)
    corner = corner.clone()  # no longer a view
    print(f"freed {release(volume) >> 20} MiB")
    return profile, corner


scan = torch.rand(256, 256, 256)
summarise(scan)
try:
    scan.sum()
except RuntimeError as error:
    print(error)

"""Takes and measures device memory in the same way on a GPU of any size and on the simulated device."""

import ctypes
import os
import statistics
from array import array

import torch

MIB = 1 << 20
GIB = 1 << 30
SIMULATED = "HOLLOW_CUDA" in os.environ

# The simulated device has no cuDNN. Convolutions then use other scratch memory than on a GPU.
torch.backends.cudnn.enabled = not SIMULATED


def block(mib, device="cuda"):
    return torch.empty(int(mib * MIB), dtype=torch.uint8, device=device)


def leave_free(gib):
    """Take all but `gib` of the device's free memory behind torch's back, as another process would."""
    torch.cuda.synchronize()
    free, _ = torch.cuda.mem_get_info()
    assert free > gib * GIB, f"this test needs {gib} GiB of free device memory, and there are {free / GIB:.1f}"
    driver = ctypes.CDLL("libcuda.so.1")
    error = driver.cuMemAlloc_v2(ctypes.byref(ctypes.c_uint64()), ctypes.c_size_t(free - int(gib * GIB)))
    assert not error, f"cuMemAlloc failed with code {error}"


def allow(gib):
    """Set the per-process fraction to what makes `gib`."""
    torch.cuda.set_per_process_memory_fraction(gib * GIB / torch.cuda.get_device_properties(0).total_memory)


def waits():
    """How often the host has waited for the simulated device. A GPU keeps no such count."""
    return ctypes.CDLL("libcuda.so.1").hollow_waits() if SIMULATED else 0


def history_is_on():
    return torch._C._cuda_isHistoryEnabled()


def pinned_bytes():
    return torch.cuda.host_memory_stats()["allocated_bytes.current"]


class Meter:
    """Reads the allocator's own count once a step: the truth that a finding's rate is compared with."""

    def __init__(self, read=torch.cuda.memory_allocated):
        # The readings' room is made in advance, so that the meter is not itself something that grows.
        self._read, self._readings, self.steps = read, array("q", [0] * 2000), 0

    def step(self):
        self._readings[self.steps] = self._read()
        self.steps += 1

    @property
    def bytes_per_step(self):
        # The first steps make optimizer state and workspaces.
        steps = range(2, self.steps)
        return statistics.linear_regression(steps, [self._readings[step] for step in steps]).slope

"""Intel's GPUs."""

from leakcb.probes.devices.caching import CachingDevice


class Xpu(CachingDevice):
    """`torch.xpu` mirrors `torch.cuda`."""

    kind = "xpu"
    error_pattern = "XPU|OUT_OF_DEVICE_MEMORY"


DEVICE = Xpu

"""Intel's GPUs."""

from leakcb.probes.devices.caching import CachingDevice


class Xpu(CachingDevice):
    """`torch.xpu` mirrors `torch.cuda`."""

    kind = "xpu"
    error_pattern = "XPU"


DEVICE = Xpu

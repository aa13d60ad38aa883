"""The detectors, one for each cause. The largest have packages of their own, beside this one."""

from leakcb.leaks.detectors.filling import Filling
from leakcb.leaks.detectors.fragmentation import Fragmentation
from leakcb.leaks.detectors.graph_cache import GraphCache
from leakcb.leaks.detectors.handles import Handles
from leakcb.leaks.detectors.recompilation import Recompilation
from leakcb.leaks.graphs.detector import KeptGraphs
from leakcb.leaks.holders.detector import Holders
from leakcb.leaks.inspection import Detector
from leakcb.leaks.unexplained.detector import UnexplainedGrowth
from leakcb.leaks.workers.detector import WorkerGrowth

DETECTORS: tuple[type[Detector], ...] = (
    Holders,
    KeptGraphs,
    UnexplainedGrowth,
    Fragmentation,
    Filling,
    Recompilation,
    Handles,
    WorkerGrowth,
    GraphCache,
)
"""They run in this order, and each sees what the earlier ones found."""

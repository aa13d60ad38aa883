"""What fills the memory at the peak of one call.

`recording.py` has torch's profiler record the call, `timeline.py` replays that to find the peak, and `measure.py` names
the holder of each allocation.
"""

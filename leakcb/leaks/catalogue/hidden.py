"""Holders that no walk can reach, since they are in C or C++. Detectors recognise them by other signs."""

from __future__ import annotations

from leakcb.leaks.catalogue.entry import GrowthKind, KnownHolder

AUTOCAST = KnownHolder(
    "autocast's cache",
    (),
    "Until its outermost block ends, autocast keeps a cast copy of every new leaf tensor that requires grad.",
    "Enter torch.autocast for each batch, not around the loop, or pass cache_enabled=False.",
    "autocast",
    GrowthKind.NEVER_INTENDED,
)
PACKED_OUTPUTS = KnownHolder(
    "tensors saved by a pack hook",
    (),
    "A pack hook returns an output itself, which then refers to its own grad_fn. Only backward frees that; gc cannot.",
    "Return tensor.detach() from the pack hook, or run passes that get no backward under torch.no_grad().",
    "saved_tensors_hooks|save_on_cpu",
    GrowthKind.NEVER_INTENDED,
)
PROFILER = KnownHolder(
    "the profiler's events",
    (),
    "torch's profiler keeps an event for every operator until it stops, and it has been recording all this time.",
    "Profile a few steps: pass schedule=torch.profiler.schedule(wait=1, warmup=1, active=3, repeat=1) and call its "
    "step() after each.",
    "profile|PyTorchProfiler",
)
EXIT_CALLBACKS = KnownHolder(
    "atexit's callbacks",
    (),
    "atexit keeps every function that is registered, with its arguments, and for a method its object.",
    "Register it once, or call atexit.unregister(function) when the object is done with.",
    "register",
)
OTHER_THREAD = KnownHolder(
    "grad mode of another thread",
    (),
    "Autograd is on in the thread that runs the model, so each result keeps its graph. Grad mode is set per thread.",
    "Put `with torch.no_grad():` inside the function that the thread runs; around submit() or start() it does nothing.",
    "submit|Thread|to_thread|run_in_executor",
    GrowthKind.NEVER_INTENDED,
)

ENTRIES = (AUTOCAST, PACKED_OUTPUTS, PROFILER, EXIT_CALLBACKS, OTHER_THREAD)

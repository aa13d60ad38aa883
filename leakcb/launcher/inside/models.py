"""Tells when a plain script has moved on to another model, as from one fold or trial to the next."""

from __future__ import annotations

import itertools
import weakref
from typing import Any

import torch
from torch.compiler import is_compiling

from leakcb.support import signals, torch_private

# An optimizer that is replaced sooner is an inner loop's, as in meta-learning, or one of several that take turns.
_LEAST_RUN_STEPS = 4
_MOST_PARAMETERS = 64


class Models:
    """Knows parameters by their storages, since a weak reference to a tensor would make `swap_tensors` fail."""

    def __init__(self) -> None:
        self.optimizers: dict[int, object] = {}
        """By id, those that have stepped and are still alive."""
        self._storages: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._began = self._batches = 0
        self._is_built = False

    def note_parameter(self, *_: object) -> None:
        """A hook for every parameter that a module registers."""
        if not is_compiling():
            self._is_built = True

    def is_next_to_predict(self, *, begins_pass: bool) -> bool:
        """Call at each batch of a script that has not trained. A pass begins a run if a model was built for it."""
        is_next = begins_pass and self._is_built and self._batches >= _LEAST_RUN_STEPS
        self._batches = 1 if is_next else self._batches + 1
        self._is_built = False
        return is_next

    def is_next(self, optimizer: Any, steps: int) -> bool:
        """Call at an optimizer's first step. It begins a run if it trains none of the parameters trained so far."""
        key, known = id(optimizer), self.optimizers
        known[key] = weakref.ref(optimizer, lambda _: known.pop(key, None))
        storages = _storages_of(optimizer)
        is_new = bool(storages) and not any(key in self._storages for key in storages)
        self._storages.update(storages)
        if not is_new or steps < self._began + _LEAST_RUN_STEPS:
            return False
        self._began = steps
        return True


def _storages_of(optimizer: Any) -> dict[int, torch.UntypedStorage]:
    """Those of its first parameters, by id."""
    groups = vars(optimizer).get("param_groups", ())  # In a wrapper it may be a property of the user's.
    parameters = itertools.chain.from_iterable(group["params"] for group in groups)
    storages = {}
    for each in itertools.islice(parameters, _MOST_PARAMETERS):
        if type(each) is torch.nn.Parameter:
            with signals.suppress(RuntimeError), torch_private.no_torch_function():  # A sparse one has no storage.
                storage = each.untyped_storage()
                storages[id(storage)] = storage
    return storages

"""Tensors that have a shape and a device, but no memory.

torch's own fake tensors take seconds for one step of a large model, and libraries take other paths when they see one.
Small tensors keep their values here, since code branches on masks and lengths.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple, NoReturn

import torch

from leakcb.oom.replay.trace import CannotReplay, Trace
from leakcb.oom.shapes import Shape
from leakcb.support import torch_private

_CPU = torch.device("cpu")
# A tensor keeps its values if it has at most this many whole numbers, or this many others.
MOST_INTEGERS = 1 << 20
_MOST_FLOATS = 64
_ALIGNMENT = 512


class TensorSpec(NamedTuple):
    """All that an operator's result depends on, but for values."""

    shape: Shape
    stride: Shape
    offset: int
    dtype: torch.dtype
    device: torch.device

    @property
    def is_small(self) -> bool:
        return math.prod(self.shape) <= (_MOST_FLOATS if self.dtype.is_floating_point else MOST_INTEGERS)


class HollowStorage:
    """Enters itself in a trace, for as long as a tensor refers to it."""

    def __init__(self, trace: Trace | None, size: int, shape: Shape, *, is_weight: bool = False) -> None:
        self._trace = trace if size else None
        self.has_values = True
        self.is_weight = is_weight
        self.number = -1
        if self._trace:
            self.number = len(self._trace.shapes)
            self._trace.shapes[self.number] = shape
            if is_weight:
                self._trace.from_weights.add(self.number)
            self._trace.requests.append((self.number, math.ceil(size / _ALIGNMENT) * _ALIGNMENT))

    def __del__(self) -> None:
        if self._trace:
            self._trace.requests.append((self.number, 0))


def needs_data(*_: object, **__: object) -> NoReturn:
    raise CannotReplay("the step needs the values of its tensors")


class _UnknownNumber:
    """What `item()` gives. It can be added up and kept, but never written, so that no made-up figure gets out."""

    def _itself(self, *_: object) -> _UnknownNumber:
        return self

    def _no(self, *_: object) -> bool:
        return False

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _itself
    __neg__ = __abs__ = __round__ = __pow__ = _itself
    __bool__ = __lt__ = __le__ = __gt__ = __ge__ = _no
    __float__ = __index__ = __reduce_ex__ = needs_data

    def __format__(self, _: str) -> str:
        return "?"


class Hollow(torch.Tensor):
    """Outside a `HollowMode`, no operator takes it."""

    _spec: TensorSpec
    _block: HollowStorage
    _known: torch.Tensor | None = None
    _original: torch.Tensor | None = None
    """The user's tensor, if this stands for one whose values have not been read yet."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    __torch_dispatch__: Any = classmethod(needs_data)
    data_ptr = untyped_storage = numpy = __dlpack__ = __reduce_ex__ = needs_data

    def known(self) -> torch.Tensor | None:
        """Its values, in a tensor on the host that is the replay's own."""
        if self._original is not None:
            with torch_private.no_dispatch():
                part = self._original.detach()[tuple(map(slice, self._spec.shape))]
                self._known = part.to(_CPU, copy=True)
            self._original = None
        return self._known if self._block.has_values else None

    def item(self) -> Any:
        return _UnknownNumber() if self.known() is None else super().item()

    def tolist(self) -> Any:
        if (values := self.known()) is None:
            needs_data()
        with torch_private.no_dispatch():
            return values.tolist()

    def __repr__(self, **_: object) -> str:  # type: ignore[override]
        return "tensor(...)"


def make(spec: TensorSpec, block: HollowStorage) -> Hollow:
    tensor: Hollow = torch_private.wrapper_tensor(Hollow, *spec)
    tensor._spec = spec
    tensor._block = block
    return tensor


def spec_of(tensor: torch.Tensor, device: torch.device) -> TensorSpec:
    return TensorSpec(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()), tensor.dtype, device)

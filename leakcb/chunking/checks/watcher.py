"""The one way in which leakcb sees the calls that a function makes to torch."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

_QUERIES = frozenset({"__get__", "size", "dim", "__len__"})
_OPERATORS_IN_PLACE = frozenset(
    f"__i{name}__" for name in ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
)


@dataclasses.dataclass(eq=False)
class TorchCall:
    """A call of one of torch's functions or of a tensor's methods."""

    func: Any
    name: str
    args: Sequence[Any]
    kwargs: Mapping[str, Any]

    def run(self) -> Any:
        return self.func(*self.args, **self.kwargs)

    def argument(self, position: int, keyword: str, default: Any = None) -> Any:
        value = self.args[position] if position < len(self.args) else self.kwargs.get(keyword)
        return default if value is None else value

    def operands(self) -> list[Tensor]:
        return tensors_in([*self.args, *self.kwargs.values()])


class Watcher(TorchFunctionMode):
    """Hands each call to `see`, which must make it through `run`. Questions about shapes and dtypes are not seen."""

    def __init__(self) -> None:
        super().__init__()
        #: A trial replaces this, so that it can undo what the calls do.
        self.run: Callable[[TorchCall], Any] = TorchCall.run

    def see(self, call: TorchCall) -> Any:
        raise NotImplementedError

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        kwargs = kwargs or {}
        if name in _QUERIES:
            answer = func(*args, **kwargs)
            if not isinstance(answer, Tensor):
                return answer
        return self.see(TorchCall(func, name, args, kwargs))


@functools.cache
def is_in_place(name: str) -> bool:
    return (name.endswith("_") and not name.endswith("__")) or name == "__setitem__" or name in _OPERATORS_IN_PLACE


def copies_only_shape(name: str) -> bool:
    """Whether a function takes nothing but a shape, a dtype or a device from its tensor."""
    return name.startswith("new_") or name.endswith("_like")


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (tuple, list)):
            found += [item for item in value if isinstance(item, Tensor)]
    return found

"""The one way in which leakcb sees the calls that a function makes to torch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

#: Runs one of torch's functions, given its name and its arguments.
Runner = Callable[[Any, str, Sequence[Any], Mapping[str, Any]], Any]

_QUERIES = frozenset({"__get__", "size", "dim", "__len__"})
_OPERATORS_IN_PLACE = frozenset(
    f"__i{name}__" for name in ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
)


def run_plainly(func: Any, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return func(*args, **kwargs)


class Watcher(TorchFunctionMode):
    """Hands each call to `see`, which must make it through `run`. Questions about shapes and dtypes pass by."""

    def __init__(self, run: Runner = run_plainly) -> None:
        super().__init__()
        self.run = run

    def see(self, func: Any, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        raise NotImplementedError

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _QUERIES and not isinstance(answer := func(*args, **kwargs), Tensor):
            return answer
        return self.see(func, name, args, kwargs)


@functools.cache
def is_in_place(name: str) -> bool:
    return (name.endswith("_") and not name.endswith("__")) or name == "__setitem__" or name in _OPERATORS_IN_PLACE


def tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, tuple | list):
            yield from (item for item in value if isinstance(item, Tensor))

"""Runs torch's dropout and its plain samplers without their noise, so that two splits can be compared."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

_RECURRENT = frozenset({"lstm", "gru", "rnn_tanh", "rnn_relu"})
_ATTENTION_DROPOUT = 4  # This is the position of `dropout_p`.
_ALLOCATORS: dict[str, Any] = {
    "rand": torch.empty,
    "randn": torch.empty,
    "rand_like": torch.empty_like,
    "randn_like": torch.empty_like,
}


class Silencer:
    """Gives each element of a draw the same value. Successive draws differ, so that a loop which rejects some ends."""

    def __init__(self) -> None:
        self._draws = 0

    def run(self, func: Any, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if "dropout" in name and args and isinstance(args[0], Tensor) and "native" not in name:
            return args[0]
        if name in _ALLOCATORS:
            options = {key: value for key, value in kwargs.items() if key != "generator"}
            result = _ALLOCATORS[name](*args, **options)
            result.data.fill_(self._draw())
            return result
        if (
            name in ("normal_", "bernoulli_")
            and not isinstance(args[0], torch.nn.Parameter)
            and _is_plain(args, kwargs)
        ):
            return args[0].fill_(1 if name == "bernoulli_" else self._draw())
        if name == "randint" and not kwargs.keys() & {"low", "high", "size", "out"}:
            low, high = args[:2] if len(args) > 2 else (0, args[0])
            value = low + int((high - low) * self._draw())
            return torch.full(args[-1], value, dtype=kwargs.get("dtype") or torch.long, device=kwargs.get("device"))
        if name == "scaled_dot_product_attention" and len(args) > _ATTENTION_DROPOUT:
            args = [*args[:_ATTENTION_DROPOUT], 0.0, *args[_ATTENTION_DROPOUT + 1 :]]
        elif name == "scaled_dot_product_attention":
            kwargs = {**kwargs, "dropout_p": 0.0}
        elif name in ("multi_head_attention_forward", "rrelu") and "training" in kwargs:
            kwargs = {**kwargs, "training": False}
        elif name in _RECURRENT:
            args = [0.0 if type(each) is float else each for each in args]
        return func(*args, **kwargs)

    def _draw(self) -> float:
        # Multiples of the golden ratio spread evenly over the unit interval.
        self._draws += 1
        return self._draws * 0.618034 % 1


def _is_plain(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether a sampler's parameters are the same for each element."""
    return not any(isinstance(each, Tensor) for each in (*args[1:], *kwargs.values()))

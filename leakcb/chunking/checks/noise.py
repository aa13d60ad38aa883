"""Runs torch's dropout and its plain samplers without their noise, so that two splits can be compared."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from leakcb.chunking.checks.watcher import TorchCall

# The position of `dropout_p` among the arguments of `scaled_dot_product_attention`.
_ATTENTION_DROPOUT = 4


class NoiseFreeRunner:
    """Gives each element of a draw the same value. Successive draws differ, so that a loop which rejects some ends."""

    def __init__(self) -> None:
        self._draws = 0

    def run(self, call: TorchCall) -> Any:
        name = call.name
        args = [*call.args]
        kwargs = {**call.kwargs}
        if "dropout" in name and "native" not in name and args and isinstance(args[0], Tensor):
            return args[0]
        if name in ("rand", "randn", "rand_like", "randn_like"):
            kwargs.pop("generator", None)
            allocate: Any = torch.empty_like if name.endswith("_like") else torch.empty
            result = allocate(*args, **kwargs)
            result.data.fill_(self._draw())
            return result
        # A sampler with further tensors has parameters for each element, and a weight is being initialised.
        if name in ("normal_", "bernoulli_") and len(call.operands()) == 1:
            if not isinstance(args[0], torch.nn.Parameter):
                return args[0].fill_(1 if name == "bernoulli_" else self._draw())
        elif name == "randint" and not kwargs.keys() & {"low", "high", "size", "out"}:
            low, high = args[:2] if len(args) > 2 else (0, args[0])
            value = low + int((high - low) * self._draw())
            return torch.full(args[-1], value, dtype=kwargs.get("dtype") or torch.long, device=kwargs.get("device"))
        elif name == "scaled_dot_product_attention":
            if len(args) > _ATTENTION_DROPOUT:
                args[_ATTENTION_DROPOUT] = 0.0
            else:
                kwargs["dropout_p"] = 0.0
        elif name in ("multi_head_attention_forward", "rrelu") and "training" in kwargs:
            kwargs["training"] = False
        elif name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
            # Their only float is the dropout between layers.
            args = [0.0 if type(each) is float else each for each in args]
        return call.func(*args, **kwargs)

    def _draw(self) -> float:
        # Multiples of the golden ratio spread evenly over the unit interval.
        self._draws += 1
        return self._draws * 0.618034 % 1

"""A disguised script does what the plain one does, without the names that it chose."""

import ast
import re
import sys
import types

import pytest
from disguise import disguise, restore

# The source, the names that must go, and the names that must stay. Each script leaves its outcome in `result`.
SCRIPTS = {
    "scopes": (
        """
        total = 0
        def make(start, *rest, stride=2, **options):
            count = start
            def bump(by=stride):
                nonlocal count
                global total
                count += by
                total += 1
                return [last := item + count for item in rest], last
            return bump
        def shadows(max):
            return max
        try:
            1 / 0
        except ZeroDivisionError as problem:
            kind = type(problem).__name__
        result = make(1, 5, stride=3)(by=4), total, shadows(max(1, 2)), kind, (lambda value: value)(7)
        """,
        "total make start rest stride options count bump by last item shadows problem kind value",
        "max ZeroDivisionError __name__",
    ),
    "a method named like a list's": (
        """
        from collections import deque
        class Bank:
            LIMIT = 2
            def __init__(self, capacity=LIMIT):
                self.stored, self.items = 0, deque(maxlen=capacity)
            def append(self, item):
                self.items.append(item)
                self.stored += 1
        bank = Bank(capacity=Bank.LIMIT)
        for number in range(5):
            bank.append(item=number)
        result = list(bank.items), bank.stored, list({1: 2}.items())
        """,
        "Bank LIMIT self capacity stored item bank number",
        "deque maxlen append items __init__",
    ),
    "an object of unknown class": (
        """
        class Meter:
            def update(self, value):
                self.latest = value
        def feed(target):
            target.update({1: 2})
            return target
        result = feed(Meter()).latest, feed({})
        """,
        "Meter value latest feed target",
        "update",
    ),
    "modules": (
        """
        import torch
        from torch import nn
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.head = nn.Linear(2, 1)
                self.register_buffer("centre", torch.ones(2))
            def forward(self, features, scale=1):
                return self.head(features - self.centre) * scale * self.training
        torch.manual_seed(0)
        net = Net()
        net.head.weight.grad = None
        result = net(torch.zeros(2), scale=2).item(), getattr(net, "centre").tolist()
        """,
        "Net head centre features net",
        "forward training weight grad scale",
    ),
    "records": (
        """
        import functools
        from dataclasses import dataclass
        from types import SimpleNamespace
        @dataclass
        class Request:
            passages: int
            aborted: bool = False
        def scaled(amount, factor):
            return amount * factor
        curves = SimpleNamespace(validation=[Request(passages=3).passages, Request(1).aborted])
        result = curves.validation, functools.partial(scaled, factor=2)(4), scaled(**{"amount": 1, "factor": 5})
        """,
        "Request passages aborted scaled curves validation",
        "factor amount",
    ),
    "what only a library calls": (
        """
        from transformers import TrainerCallback
        class Sink:
            written = []
            def write(self, text):
                self.written.append(text)
        class Watch(TrainerCallback):
            def on_step_end(self, args, state, control, model=None, **kwargs):
                seen = model
                return seen
        print("a", file=Sink())
        result = Sink.written, eval("lambda each: each.on_step_end(1, 2, 3, model=4)")(Watch())
        """,
        "Sink written text Watch seen",
        "write on_step_end model",
    ),
    "names in strings": (
        """
        class Pair:
            __slots__ = ("left", "right")
            def __init__(self):
                self.left, self.right = 1, 2
        result = [getattr(Pair(), side) for side in ("left", "right")]
        """,
        "Pair side",
        "left right",
    ),
}


def outcome(source, variable, monkeypatch):
    module = types.ModuleType("script")
    monkeypatch.setitem(sys.modules, "script", module)
    exec(source, vars(module))
    return vars(module)[variable]


@pytest.mark.parametrize(("text", "gone", "kept"), SCRIPTS.values(), ids=SCRIPTS)
def test_only_the_scripts_own_names_change(text, gone, kept, monkeypatch):
    source = ast.unparse(ast.parse(f"if True:{text}").body[0].body) + "\n"
    disguised, names = disguise(source)
    words = set(re.findall(r"\w+", disguised))
    assert not words & set(gone.split()), disguised
    assert words >= set(kept.split()), disguised
    assert outcome(disguised, names["result"], monkeypatch) == outcome(source, "result", monkeypatch)
    assert restore(disguised, names) == source


def test_a_new_name_is_none_that_the_script_has():
    source = "first = 'q000'\n"
    disguised, names = disguise(source)
    assert "first" not in disguised and restore(disguised, names) == source

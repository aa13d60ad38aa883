"""Holders and advice are written as the user would type them, and suit whoever owns the holder."""

import email.message
import gc
import http.cookiejar
import itertools
import sched
from collections import UserList
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
from runs import block
from torch import nn

from leakcb import LeakError, assert_no_leak, why_alive


def leak_of(step):
    gc.collect()
    with pytest.raises(LeakError) as caught:
        assert_no_leak(step, steps=40)
    (finding,) = caught.value.findings
    return finding


class State(NamedTuple):
    count: int
    params: list


def test_a_named_tuples_field_goes_by_its_name():
    state = State(0, [])

    def step():
        state.params.append(block())

    finding = leak_of(step)
    assert finding.holder.startswith("state.params[*] in ")
    assert finding.explanation.startswith("state.params gains")


def test_why_alive_names_a_field_of_torchs_own_tuples():
    best = torch.ones(4, 4).max(0)
    assert "best.values" in str(why_alive(best[0]))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.seen = []

    def forward(self):
        self.seen.append(block())


def test_like_holders_go_by_the_first_and_the_advice_by_the_lines_spelling():
    model = nn.ModuleDict({"encoder": Layer(), "decoder": Layer()})

    def step():
        for layer in model.values():
            layer()

    finding = leak_of(step)
    assert finding.holder.startswith("model.decoder.seen[*] in ") and "1 more like it" in finding.contents
    assert finding.explanation.startswith("self.seen gains")


def test_a_tensors_method_is_not_advised_for_a_record():
    model, rows = nn.Linear(64, 256), []

    def step():
        row = {"output": model(torch.ones(64, 64)).relu()}
        rows.append(row)

    assert "row.detach()" not in leak_of(step).fix


def test_a_librarys_container_gets_no_advice_that_needs_its_insides():
    scheduler = sched.scheduler()

    def step():
        scheduler.enter(1000, 0, print, (block(),))

    finding = leak_of(step)
    assert "sched's scheduler" in finding.explanation
    assert finding.fix.startswith("Replace scheduler with a new one") and "deque" not in finding.fix


def test_a_users_subclass_does_not_own_its_bases_container():
    class Letter(email.message.Message):
        pass

    letter = Letter()

    def step():
        letter.attach(block())

    assert leak_of(step).fix.startswith("Replace letter with a new one")


def test_a_librarys_own_method_for_emptying_is_advised():
    jar, numbers = http.cookiejar.CookieJar(), itertools.count()

    def step():
        jar.set_cookie(SimpleNamespace(domain="example", path="/", name=next(numbers), value=block()))

    assert leak_of(step).fix.startswith("Call jar.clear()")


class Accelerator:
    def __init__(self):
        self._models = []


def on_a_namespace():
    return SimpleNamespace(_models=[])


def on_a_librarys_module():
    module = nn.Sequential()
    vars(module).update(_models=[])
    return module


def in_a_wrapper():
    return SimpleNamespace(_models=UserList())


@pytest.mark.parametrize("make", [Accelerator, on_a_namespace, on_a_librarys_module, in_a_wrapper])
def test_a_users_container_is_the_users_whatever_it_is_called(make):
    accelerator = make()

    def step():
        accelerator._models.append(block())

    assert leak_of(step).fix.endswith("after this line: accelerator._models.clear()")


def test_hooks_on_a_users_own_module_are_hooks():
    layer = Layer()

    def step():
        layer.register_forward_hook(print)

    assert leak_of(step).cause == "hook_accumulation"


def test_autocast_is_not_blamed_for_other_growth_inside_it():
    model, kept = nn.Linear(512, 4), []

    def step():
        model(torch.rand(64, 512))
        kept.append(block(128))

    with torch.autocast("cpu"):
        assert leak_of(step).holder.startswith("kept[*] in ")

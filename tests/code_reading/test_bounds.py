"""A holder is bounded or not by what the code does with it, however that is spelled."""

import collections
import contextlib
import heapq
import itertools
import logging.handlers
import random
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from runs import block

from leakcb import LeakMonitor

BOUNDED, UNBOUNDED = [], []
# No job gets this far, so none is seen to level off.
MOST = 1000


def bounded(make):
    BOUNDED.append(pytest.param(make, id=make.__name__))
    return make


def unbounded(make):
    UNBOUNDED.append(pytest.param(make, id=make.__name__))
    return make


def findings_of(step, tmp_path, epochs=6, steps=40, phase="train"):
    """Each status that a finding ever had, and the findings at the end."""
    statuses = set()
    with LeakMonitor(log_dir=tmp_path, on_growing=[], on_leak=[]) as monitor:
        for _ in range(epochs):
            for _ in monitor.watch(range(steps), phase):
                step()
                statuses |= {each.status for each in monitor.findings}
    return statuses | {each.status for each in monitor.findings}, monitor.findings


def trim(a, b):
    if b is not None and len(a) > b:
        a.pop(0)


class Store:
    def __init__(self, n):
        self.things, self.n = [], n

    def __len__(self):
        return len(self.things)

    @property
    def done(self):
        return len(self) >= self.n

    def take(self, thing):
        self.things.append(thing)
        self.after()

    def after(self):
        pass


@bounded
def room_left_in_a_variable():
    kept = []

    def step():
        room = MOST - len(kept)
        if room > 0:
            kept.append(block())

    return step


@bounded
def count_within_a_range():
    state = SimpleNamespace(kept=[], count=0)

    def step():
        state.count += 1
        if state.count in range(MOST):
            state.kept.append(block())

    return step


@bounded
def counter_that_rises():
    kept, a = [], 0

    def step():
        nonlocal a
        if a < MOST:
            kept.append(block())
            a += 1

    return step


@bounded
def counter_that_falls():
    state = SimpleNamespace(kept=[], a=MOST)

    def step():
        if not state.a > 0:
            return
        state.a -= 1
        state.kept.append(block())

    return step


@bounded
def counter_tested_for_truth():
    state = SimpleNamespace(kept=[], a=MOST)

    def step():
        if state.a:
            state.a -= 1
            state.kept.append(block())

    return step


@bounded
def helper_with_keywords():
    kept, other = [], [1]

    def step():
        kept.append(block())
        trim(b=3, a=other)
        trim(b=MOST, a=kept)

    return step


@bounded
def trimmed_through_a_loop_variable():
    history = {"a": [], "b": []}

    def step():
        history["b"].append(block())
        for values in history.values():
            if len(values) > MOST:
                values.pop(0)

    return step


@bounded
def trimmed_through_getattr():
    state = SimpleNamespace(a=[], b=[])

    def step():
        state.a.append(block())
        for name in ("a", "b"):
            setattr(state, name, getattr(state, name)[-MOST:])

    return step


@bounded
def limit_in_a_subclass():
    class Capped(Store):
        def after(self):
            while self.done:
                del self.things[0]

    store = Capped(MOST)
    return lambda: store.take(block())


@bounded
def limit_in_the_caller():
    store = Store(MOST)

    def step():
        if not store.done:
            store.take(block())

    return step


@bounded
def subclass_of_a_container():
    class Recent(collections.OrderedDict):
        def __setitem__(self, key, value):
            super().__setitem__(key, value)
            if len(self) > MOST:
                self.popitem(last=False)

    cache = Recent()

    def step():
        cache[object()] = block()

    return step


@bounded
def limit_in_a_library():
    handler = logging.handlers.BufferingHandler(MOST)
    return lambda: handler.handle(logging.makeLogRecord({"args": (block(),)}))


@bounded
def budget_of_bytes():
    state = SimpleNamespace(kept=collections.deque(), used=0)

    def step():
        state.kept.append(item := block())
        state.used += item.nbytes
        while state.used > 2**27:
            state.used -= state.kept.popleft().nbytes

    return step


@bounded
def reservoir():
    kept, numbers = [], itertools.count()

    def step():
        number = next(numbers)
        if number < MOST:
            kept.append(block())
        elif (slot := random.randrange(number)) < MOST:
            kept[slot] = block()

    return step


@bounded
def heap_with_a_chosen_function():
    best, numbers = [], itertools.count()

    def step():
        push = heapq.heappush if len(best) < MOST else heapq.heappushpop
        push(best, (next(numbers), block()))

    return step


@bounded
def ring_that_catches_an_error():
    ring = SimpleNamespace(data=[], i=0, n=MOST)

    def step():
        try:
            ring.data[ring.i] = block()
        except IndexError:
            ring.data.append(block())
        ring.i = (ring.i + 1) % ring.n

    return step


@bounded
def window_of_keys():
    history, numbers = {}, itertools.count()

    def step():
        number = next(numbers)
        history[number] = block()
        history.pop(number - MOST, None)

    return step


@bounded
def window_of_steps():
    kept, state = collections.deque(), SimpleNamespace(now=0)

    def step():
        state.now += 1
        kept.append((state.now, block()))
        while state.now - kept[0][0] > MOST:
            kept.popleft()

    return step


@bounded
def window_of_time():
    kept = collections.deque()

    def step():
        now = time.monotonic()
        kept.append((now, block()))
        while kept and kept[0][0] < now - 120:
            kept.popleft()

    return step


@bounded
def window_by_a_filter():
    state = SimpleNamespace(now=0, kept=[])

    def step():
        state.now += 1
        state.kept.append((state.now, block()))
        state.kept = [each for each in state.kept if each[0] > state.now - MOST]

    return step


@bounded
def joined_and_cut():
    state = SimpleNamespace(memory=torch.ones(16384, 1))

    def step():
        state.memory = torch.cat([state.memory, torch.ones(16384, 1)], dim=1)[:, -MOST:]

    return step


@bounded
def joined_and_measured():
    state = SimpleNamespace(memory=np.ones((1, 8192)))

    def step():
        state.memory = np.concatenate([state.memory, np.ones((1, 8192))])
        if state.memory.shape[0] > MOST:
            state.memory = state.memory[1:]

    return step


@bounded
def flushed_by_a_period():
    state = SimpleNamespace(kept=[], steps=0)

    def step():
        state.steps += 1
        state.kept.append(block())
        if state.steps % MOST == 0:
            state.kept = []

    return step


@bounded
def flushed_by_size():
    kept = []

    def write_out():
        kept.clear()

    def step():
        kept.append(block())
        if len(kept) == MOST:
            write_out()

    return step


@unbounded
def filter_that_looks_like_a_counter():
    kept = []

    def step():
        for sample in [block()]:
            count = sample.numel()
            if count < 10**6:
                kept.append(sample)

    return step


@unbounded
def limit_of_none():
    kept = []

    def step():
        kept.append(block())
        trim(kept, None)

    return step


@unbounded
def limit_of_infinity():
    store = Store(float("inf"))

    def step():
        if not store.done:
            store.take(block())

    return step


@unbounded
def limit_on_another_list():
    kept, other = [], []

    def step():
        kept.append(block())
        other.append(0)
        trim(other, MOST)

    return step


@unbounded
def limit_on_another_object():
    state, other = SimpleNamespace(kept=[]), SimpleNamespace(kept=[])

    def step():
        state.kept.append(block())
        other.kept.clear()

    return step


@unbounded
def removes_less_than_it_adds():
    kept = []

    def step():
        kept.extend([block(), block()])
        trim(kept, 10)

    return step


@unbounded
def trims_a_copy():
    state = SimpleNamespace(kept=[])

    def step():
        state.kept.append(block())
        kept = state.kept
        if len(kept) > 10:
            kept = kept[-10:]

    return step


@unbounded
def flush_that_drops_nothing():
    kept = []

    def write_out(items):
        items = []
        return items

    def step():
        kept.append(block())
        if len(kept) >= 20:
            write_out(kept)

    return step


@unbounded
def removal_by_the_wrong_key():
    history, numbers = {}, itertools.count()

    def step():
        number = next(numbers)
        history[str(number)] = block()
        with contextlib.suppress(KeyError):
            del history[number]

    return step


@unbounded
def length_that_only_starts_the_learning():
    kept = []

    def step():
        kept.append(block())
        if len(kept) > 32:
            random.sample(kept, 32)

    return step


@unbounded
def counter_of_warm_up():
    state = SimpleNamespace(kept=[], steps=0)

    def step():
        state.steps += 1
        if state.steps > 5:
            state.kept.append(block())

    return step


@unbounded
def period_that_only_thins_it_out():
    state = SimpleNamespace(kept=[], steps=0)

    def step():
        state.steps += 1
        if state.steps % 2 == 0:
            state.kept.append(block())

    return step


@unbounded
def clearing_that_nothing_calls():
    class Meter:
        def __init__(self):
            self.kept = []

        def __call__(self):
            self.kept.append(block())

        def start_over(self):
            self.kept = []

    return Meter()


@bounded
def helper_that_answers_none():
    state = SimpleNamespace(slots={}, count=0)

    def place(count, room):
        if count < room:
            return count
        return None

    def step():
        slot = place(state.count, MOST)
        state.count += 1
        if slot is not None:
            state.slots[slot] = block()

    return step


@bounded
def helper_that_cuts_a_tensor():
    state = SimpleNamespace(past=torch.zeros(0, 4096))

    def cut(rows):
        if rows.size(0) <= MOST:
            return rows
        return rows[-MOST:]

    def step():
        state.past = cut(torch.cat([state.past, torch.zeros(1, 4096)]))

    return step


@unbounded
def removal_on_one_path_of_two():
    waiting, numbers = {}, itertools.count()

    def step():
        number = next(numbers)
        waiting[number] = block()
        if random.random() < 0.5:
            waiting.pop(number)

    return step


@bounded
def slice_up_to_the_room_left():
    kept = []

    def step():
        room = max(0, MOST - len(kept))
        kept.extend([block(32), block(32)][:room])

    return step


@bounded
def loop_over_a_budget():
    state = SimpleNamespace(kept=[], budget=MOST)

    def step():
        for _ in range(min(2, state.budget)):
            state.kept.append(block(32))
        state.budget -= 2

    return step


@unbounded
def slice_of_a_fixed_length():
    kept, width = [], 3

    def step():
        kept.extend([block(32), block(32), block(32)][: width - 1])

    return step


@bounded
def first_of_several_stages():
    state = SimpleNamespace(kept=[], step=0)

    def step():
        state.step += 1
        if state.step // MOST == 0:
            state.kept.append(block())

    return step


@unbounded
def every_stage_but_the_first():
    state = SimpleNamespace(kept=[], step=0)

    def step():
        state.step += 1
        if state.step // 10 > 0:
            state.kept.append(block())

    return step


@bounded
def list_of_milestones():
    state = SimpleNamespace(kept=[], step=0, milestones=list(range(0, MOST, 2)))

    def step():
        state.step += 1
        if state.step in state.milestones:
            state.kept.append(block())

    return step


@bounded
def key_under_a_mask():
    state = SimpleNamespace(slots={}, step=0)

    def step():
        state.step += 1
        state.slots[state.step & 1023] = block()

    return step


@pytest.mark.parametrize("make", BOUNDED)
def test_a_bound_that_fits_is_not_mentioned(make, tmp_path):
    assert findings_of(make(), tmp_path) == (set(), [])


@pytest.mark.parametrize("make", UNBOUNDED)
def test_what_only_looks_like_a_bound_is_no_excuse(make, tmp_path):
    _, findings = findings_of(make(), tmp_path)
    assert [(each.status, each.cause) for each in findings] == [("leak", "tensor_accumulation")]


@pytest.mark.parametrize(("most", "statuses"), [(MOST, []), (None, ["leak"])])
def test_code_without_source_gets_the_same_verdict(most, statuses, tmp_path):
    space = {"block": block, "most": most, "kept": []}
    source = "def step():\n    kept.append(block())\n    if most and len(kept) > most:\n        kept.pop(0)"
    exec(compile(source, "<stdin>", "exec"), space)
    job = SimpleNamespace(kept=space["kept"], step=space["step"])
    assert [each.status for each in findings_of(job.step, tmp_path)[1]] == statuses

"""Each kind of holder with its line, and each kind of healthy buffer. `assert_no_leak` runs the same engine."""

import contextlib
import functools
import gc
import heapq
import itertools
import logging
import queue
from collections import OrderedDict, defaultdict, deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torchmetrics
from runs import block
from torch import nn

from leakcb import LeakError, assert_no_leak

LEAKS, HEALTHY = [], []
REGISTRY = []


def leaks(cause, holder, line):
    return lambda make: LEAKS.append(pytest.param(make, cause, holder, line, id=make.__name__))


def healthy(make):
    HEALTHY.append(pytest.param(make, id=make.__name__))


def loss_of(model):
    return model(torch.randn(64, 64)).square().mean()


def mlp():
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64))


@leaks("tensor_accumulation", "test_holders.REGISTRY[*]", "REGISTRY.append(block())")
def module_global():
    def step():
        REGISTRY.append(block())

    return step


@leaks("tensor_accumulation", "seen[*] in step()", "seen.append(block())")
def default_argument():
    def step(seen=[]):  # noqa: B006
        seen.append(block())

    return step


@leaks("tensor_accumulation", "Tracker.everything[*]", "self.everything.append(block())")
def class_attribute():
    class Tracker:
        everything = []  # noqa: RUF012

        def __call__(self):
            self.everything.append(block())

    return Tracker()


@leaks(
    "tensor_accumulation", "parts['masks'][*]['mask']", "target.append({'mask': block(), 'id': 1})".replace("'", '"')
)
def through_an_alias_and_a_helper():
    state = SimpleNamespace(parts=defaultdict(list))

    def remember(target):
        target.append({"mask": block(), "id": 1})

    def step():
        remember(state.parts["masks"])

    return step


@leaks("tensor_accumulation", "visits[*][*]", "own.append(block())")
def through_an_alias_of_one_element():
    visits, rows = {row: [] for row in range(40)}, itertools.cycle(range(40))

    def step():
        own = visits[next(rows)]
        own.append(block())

    return step


@leaks("tensor_accumulation", "frames[*] in clips()", "frames.append(block())")
def generator_local():
    def clips():
        frames = []
        while True:
            frames.append(block())
            yield

    return functools.partial(next, clips())


@leaks("tensor_accumulation", "features", "features(object())")
def cache_decorator():
    @functools.cache
    def features(key):
        return block()

    def step():
        features(object())

    return step


@leaks("tensor_accumulation", "metric.preds[*]", "metric.update(torch.rand(4096), torch.randint(2, (4096,)))")
def metric_state():
    metric = torchmetrics.classification.BinaryAUROC()

    def step():
        metric.update(torch.rand(4096), torch.randint(2, (4096,)))

    return step


@leaks("tensor_accumulation", "failures[*]", "failures.append(error)")
def stored_exception():
    failures = []

    def attempt(batch):
        raise ValueError

    def step():
        try:
            attempt(block())
        except ValueError as error:
            failures.append(error)

    return step


@leaks("tensor_accumulation", "pending.queue[*]", "pending.put(block())")
def queue_backlog():
    pending = queue.Queue()

    def step():
        pending.put(block())

    return step


@leaks("tensor_accumulation", "batches[*]", "batches = itertools.cycle(block() for _ in itertools.count())")
def cycling_iterator():
    batches = itertools.cycle(block() for _ in itertools.count())

    def step():
        next(batches)

    return step


@leaks("tensor_accumulation", "bank", "bank = torch.cat([bank, block()])")
def rebinding():
    bank = block()

    def step():
        nonlocal bank
        bank = torch.cat([bank, block()])

    return step


@leaks("python_objects", "rows[*]", "rows.append(torch.rand(256).tolist())")
def python_numbers():
    rows = []

    def step():
        rows.append(torch.rand(256).tolist())

    return step


@leaks("view_pins_storage", "firsts[*]", "firsts.append(block(256)[:4])")
def tensor_views():
    firsts = []

    def step():
        firsts.append(block(256)[:4])

    return step


@leaks("view_pins_storage", "firsts[*]", "firsts.append(np.ones(50_000)[:4])")
def array_views():
    firsts = []

    def step():
        firsts.append(np.ones(50_000)[:4])

    return step


@leaks("autograd_graph", "total", "total += loss")
def running_total():
    model, total = mlp(), 0.0

    def step():
        nonlocal total
        loss = loss_of(model)
        loss.backward()
        total += loss

    return step


@leaks("autograd_graph", "state.memory", "_, state.memory = model(torch.randn(30, 4, 8), state.memory)")
def recurrent_state():
    model, state = nn.GRU(8, 32), SimpleNamespace(memory=None)

    def step():
        _, state.memory = model(torch.randn(30, 4, 8), state.memory)

    return step


@leaks("autograd_graph", "losses[*]", "losses.append(loss)")
def losses_with_graphs():
    model, losses = mlp(), []

    def step():
        loss = loss_of(model)
        loss.backward()
        losses.append(loss)

    return step


@leaks("hook_accumulation", "model[0]._forward_hooks", "model[0].register_forward_hook(lambda *_: None)")
def module_hooks():
    model = mlp()

    def step():
        model[0].register_forward_hook(lambda *_: None)

    return step


@leaks("hook_accumulation", "weight._backward_hooks", "weight.register_hook(torch.clone)")
def tensor_hooks():
    weight = torch.ones(1, requires_grad=True)

    def step():
        weight.register_hook(torch.clone)

    return step


@leaks(
    "python_objects",
    "getLogger('piling').handlers",
    "logging.getLogger('piling').addHandler(handler)".replace("'", '"'),
)
def library_registry():
    def step():
        handler = logging.NullHandler()
        handler.buffer = bytes(20_000)
        logging.getLogger("piling").addHandler(handler)

    return step


@leaks("reference_cycle", "Batch.transform", "self.transform = self.jitter")
def garbage_cycle():
    class Batch:
        def __init__(self):
            self.points = block(128)
            self.transform = self.jitter

        def jitter(self):
            pass

    gc.disable()
    return Batch


@healthy
def deque_with_maxlen():
    replay = deque(maxlen=10_000)
    return lambda: replay.append(block())


@healthy
def ring_on_a_list():
    ring = SimpleNamespace(items=[], capacity=10_000, position=0)

    def step():
        if len(ring.items) < ring.capacity:
            ring.items.append(block())
        else:
            ring.items[ring.position] = block()

    return step


@healthy
def ring_on_a_dict():
    slots, counter = {}, itertools.count()

    def step():
        slots[next(counter) % 10_000] = block()

    return step


@healthy
def trimmed_by_slice():
    recent = []

    def step():
        recent.append(block())
        del recent[:-10_000]

    return step


@healthy
def least_recently_used():
    cache = OrderedDict()

    def step():
        cache[object()] = block()
        while len(cache) > 10_000:
            cache.popitem(last=False)

    return step


@healthy
def top_k():
    best, counter = [], itertools.count()

    def step():
        heapq.heappush(best, (next(counter), block()))
        if len(best) > 10_000:
            heapq.heappop(best)

    return step


@healthy
def bounded_cache_decorator():
    cached = functools.lru_cache(maxsize=10_000)(lambda key: block())
    return lambda: cached(object())


@healthy
def flushed_now_and_then():
    buffer, counter = [], itertools.count(1)

    def step():
        buffer.append(block())
        if next(counter) % 500 == 0:
            buffer.clear()

    return step


@healthy
def cache_that_fills():
    cache, counter = {}, itertools.cycle(range(120))
    return lambda: cache.setdefault(next(counter), block())


@healthy
def views_of_one_tensor():
    data, rows = torch.ones(200, 20_000), []
    return lambda: rows.append(data[len(rows)])


@healthy
def the_same_tensor_again_and_again():
    shared, rows = [block(4096)], []
    return lambda: rows.append(shared[0])


@healthy
def a_buffer_allocated_in_advance():
    table, counter = torch.empty(200, 100_000), itertools.count()
    return lambda: table[next(counter)].fill_(1)


@healthy
def inputs_that_get_longer():
    state, counter = SimpleNamespace(batch=None), itertools.count(1)

    def step():
        state.batch = block(32 * next(counter))

    return step


@healthy
def logged_numbers():
    model, history = mlp(), defaultdict(list)

    def step():
        for name in range(60):
            history[f"metric {name}"].append(loss_of(model).item() if name == 0 else name / 7)

    return step


@healthy
def truncated_backpropagation():
    model, state = nn.GRU(8, 64), SimpleNamespace(hidden=None, loss=0, steps=0)

    def step():
        outputs, state.hidden = model(torch.randn(4, 16, 8), state.hidden)
        state.loss, state.steps = state.loss + outputs.mean(), state.steps + 1
        if state.steps % 150 == 0:
            state.loss.backward()
            state.hidden, state.loss = state.hidden.detach(), 0

    return step


@pytest.fixture(autouse=True)
def _clean():
    gc.collect()
    yield
    gc.enable()
    REGISTRY.clear()
    logging.getLogger("piling").handlers.clear()


@pytest.mark.parametrize(("make", "cause", "holder", "line"), LEAKS)
def test_a_leak_is_named(make, cause, holder, line):
    with pytest.raises(LeakError) as caught:
        assert_no_leak(make())
    (finding,) = caught.value.findings
    assert (finding.status, finding.cause, finding.location.source) == ("leak", cause, line)
    assert holder in finding.holder
    assert str(caught.value) == str(finding)


@pytest.mark.parametrize("make", HEALTHY)
def test_a_buffer_is_not_a_leak(make):
    assert assert_no_leak(make()) is None


def test_two_faults_give_two_findings_and_a_pair_of_lists_gives_one():
    model, predictions, targets = mlp(), [], []

    def step():
        predictions.append(block())
        targets.append(block(32))
        model(torch.ones(64))
        model.register_forward_hook(lambda *_: None)

    with pytest.raises(LeakError) as caught:
        assert_no_leak(step)
    assert [finding.cause for finding in caught.value.findings] == ["tensor_accumulation", "hook_accumulation"]
    assert "targets" in caught.value.findings[0].explanation


def test_open_files_are_a_handle_leak(tmp_path):
    with contextlib.ExitStack() as stack:
        files = []
        stack.callback(lambda: [file.close() for file in files])

        def step():
            files.append(open(tmp_path / "log", "a"))  # noqa: SIM115

        with pytest.raises(LeakError, match=r"handle leak[^$]*files\[\*\]"):
            assert_no_leak(step)


@pytest.mark.parametrize("phase", ["predict", "train"])
def test_predictions_for_the_caller_are_the_jobs_results(phase, monitor):
    def embed():
        vectors = []
        for _ in range(200):
            vectors.append(block())
            monitor.step(phase)
        return torch.stack(vectors)

    embed()
    monitor.close()
    assert not monitor.findings


def test_clearing_code_that_never_runs_is_no_excuse(monitor):
    outputs, verbose = [], False
    for _ in range(8):
        for _ in monitor.watch(range(20)):
            outputs.append(block())
        if verbose:
            outputs.clear()
    (finding,) = monitor.findings
    assert (finding.status, finding.fix) == ("leak", "Call outputs.clear() at the end of every epoch.")


def test_too_few_steps_are_refused():
    with pytest.raises(ValueError, match="pass 20 or more"):
        assert_no_leak(lambda: None, steps=3)

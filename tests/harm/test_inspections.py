"""The ways in which a diagnosis could crash or change a run."""

import gc
import sys
import threading
import weakref

import pytest
import torch
from runs import block, script
from torch import nn

import leakcb
from leakcb import LeakError, assert_no_leak, census, why_alive


def look_in_every_way(tensor):
    kept = []
    census()
    why_alive(tensor)
    with pytest.raises(LeakError):
        assert_no_leak(lambda: kept.append(block()), steps=20)


def test_a_long_chain_can_still_be_freed_after_many_looks(tmp_path):
    output = script(
        "import threading, torch, leakcb\n"
        "from leakcb.heap import graphs\n"
        "weight, box = torch.ones(1, requires_grad=True), [0]\n"
        "with leakcb.LeakMonitor() as monitor:\n"
        "    for step in range(120_000):\n"
        "        box[0] = box[0] + weight\n"
        "        monitor.step()\n"
        "        if step % 2000 == 0:\n"
        "            leakcb.census()\n"
        "touched = graphs.touched()\n"
        "threading.stack_size(512 << 10)\n"
        "thread = threading.Thread(target=box.clear)\n"
        "thread.start()\n"
        "thread.join()\n"
        "print('freed', 0 < touched <= graphs.MAX_TOUCHED + 100, graphs.touched())\n",
        tmp_path,
    )
    assert output.endswith("freed True 0\n")


def test_compiled_code_stays_compiled_and_is_not_compiled_again(tmp_path):
    output = script(
        "import torch, leakcb\n"
        "compiles, calls, kept = [], [], []\n"
        "def backend(graph, inputs):\n"
        "    compiles.append(1)\n"
        "    return lambda *args: (calls.append(1), graph(*args))[1]\n"
        "function = torch.compile(lambda x: x.sin() + 1, backend=backend, fullgraph=True)\n"
        "with leakcb.LeakMonitor() as monitor:\n"
        "    for _ in range(200):\n"
        "        kept.append(function(torch.ones(20_000)))\n"
        "        monitor.step()\n"
        "print(len(compiles), len(calls), monitor.findings[0].location.line)\n",
        tmp_path,
    )
    assert output.endswith("1 200 9\n")


def test_a_transformer_keeps_its_fast_path_while_it_is_watched():
    layer = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 16, batch_first=True), 1).eval()
    inputs, mask = torch.randn(64, 8, 16), torch.arange(8).expand(64, 8) > 4
    outputs = []
    with torch.no_grad():
        expected = layer(inputs, src_key_padding_mask=mask)
        with pytest.raises(LeakError):
            assert_no_leak(lambda: outputs.append(layer(inputs, src_key_padding_mask=mask)), steps=60)
    assert all(torch.equal(output, expected) for output in outputs)


def test_del_still_frees_at_once():
    gc.disable()
    try:
        tensor = block()
        alive = weakref.ref(tensor.untyped_storage())
        look_in_every_way(tensor)
        del tensor
        assert alive() is None
    finally:
        gc.enable()


def test_a_whole_diagnosis_leaves_no_cycle_that_holds_a_frame(monitor):
    def train():
        kept, marker = [], block()
        for _ in range(150):
            kept.append(block())
            monitor.step()
        return weakref.ref(marker.untyped_storage())

    gc.disable()
    try:
        assert train()() is None
    finally:
        gc.enable()
    assert monitor.findings


def test_locals_that_the_user_holds_are_left_alone():
    value = 1
    held = locals()
    census()
    assert held["value"] == value


def test_a_census_inside_a_trace_function_unbinds_nothing():
    def traced():
        value = 1
        value += 1
        return value

    def tracer(frame, event, arg):
        if frame.f_code is traced.__code__:
            census()
            return tracer

    previous = sys.gettrace()
    sys.settrace(tracer)
    try:
        assert traced() == 2
    finally:
        sys.settrace(previous)


def test_it_stands_down_for_another_tracer():
    kept, tracers = [], set()

    def tracer(*_):
        return None

    def step():
        kept.append(block())
        tracers.add(sys.gettrace())

    previous = sys.gettrace()
    sys.settrace(tracer)
    try:
        with pytest.raises(LeakError, match=r"kept.append\(block"):
            assert_no_leak(step, steps=40)
    finally:
        sys.settrace(previous)
    assert tracers == {tracer}


def test_tensors_can_still_be_swapped():
    first, second = nn.Parameter(torch.zeros(3)), nn.Parameter(torch.ones(3))
    look_in_every_way(first)
    torch.utils.swap_tensors(first, second)
    assert first.sum() == 3


def test_no_user_code_runs():
    ran = []

    def spy(name):
        return lambda *_, **__: ran.append(name)

    names = [
        "__getattr__",
        "__repr__",
        "__len__",
        "__iter__",
        "__sizeof__",
        "__eq__",
        "__bool__",
        "__getitem__",
        "items",
    ]
    traps = {name: spy(name) for name in names} | {name: property(spy(name)) for name in ("__class__", "shape", "grad")}
    meta = type("Meta", (type,), {name: spy(name) for name in ("__getattr__", "__eq__", "__hash__")})
    odd = [
        meta("Odd", (object,), dict(traps))(),
        type("List", (list,), traps)([block()]),
        type("Dict", (dict,), traps)(a=1),
    ]
    subclass = type("Sub", (torch.Tensor,), {"__torch_function__": classmethod(spy("torch_function"))})
    odd += [torch.Tensor._make_subclass(subclass, block()), weakref.proxy(set())]
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: (ran.append("unpack"), x)[1]):
        graph = torch.ones(9, requires_grad=True).exp().sum()
    ran.clear()
    look_in_every_way(graph)
    assert ran == []


def test_other_threads_may_change_containers_meanwhile():
    table, members, done = {}, set(), threading.Event()

    def churn():
        for step in iter(lambda: None if done.is_set() else object(), None):
            table[step] = [step]
            members.add(step)
            if len(table) > 3000:
                table.clear()
                members.clear()

    thread, interval, kept = threading.Thread(target=churn), sys.getswitchinterval(), block()
    sys.setswitchinterval(1e-4)
    thread.start()
    try:
        for _ in range(5):
            assert any("kept" in row.holder for row in census().rows)
            assert why_alive(kept)
    finally:
        done.set()
        thread.join()
        sys.setswitchinterval(interval)


def test_a_released_tensor_is_no_obstacle():
    gone = block(1024)
    leakcb.release(gone)
    assert not any("gone" in row.holder for row in census().rows)


def test_a_huge_heap_is_sampled_in_little_memory(tmp_path):
    output = script(
        "import resource, torch, leakcb\n"
        "objects = [[] for _ in range(3_000_000)]\n"
        "tensors = [torch.empty(4) for _ in range(200_000)]\n"
        "leakcb.census, leakcb.why_alive\n"
        "before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss\n"
        "result = leakcb.census()\n"
        "print(leakcb.why_alive(tensors[123_457])[0], result.rows[0].bytes, result.notes[0], sep='\\n')\n"
        "print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) >> 10)\n",
        tmp_path,
    )
    path, size, note, extra_mib = output.splitlines()[-4:]
    assert path.startswith("tensors[") and "sampled" in note
    assert int(size) == pytest.approx(3_200_000, rel=0.01)
    assert int(extra_mib) < 100

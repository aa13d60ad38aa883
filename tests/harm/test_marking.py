"""Marking autograd nodes patches torch for a few steps. Nothing that a job can see may change."""

import copy
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from runs import script
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader
from torch.utils.hooks import RemovableHandle

from leakcb import LeakMonitor
from leakcb.support import frames, graph_marks
from leakcb.support.graph_marks import Marker

WEIGHT = torch.ones(4, requires_grad=True)
LEAK = """
import torch, leakcb
from leakcb.support.graph_marks import Marker
def leak(weight):
    state = torch.zeros(2, 128, 128)
    state[0] = state[0] * weight.sum()
"""


def torchs_state():
    switches = (torch.is_anomaly_enabled, torch.is_anomaly_check_nan_enabled, torch.set_anomaly_enabled)
    patched = (torch.fx.traceback.format_stack, torch.autograd._engine_run_backward, RemovableHandle.__init__)
    return (*switches, *patched, torch._C.is_anomaly_enabled(), torch._C.is_anomaly_check_nan_enabled())


def is_marked(tensor):
    return bool(graph_marks.stack_of(tensor.grad_fn))


def leak(weight):
    state = torch.zeros(2, 128, 128)
    state[0] = state[0] * weight.sum()


@pytest.fixture(autouse=True)
def _torch_is_left_as_it_was(own_threads):
    before = torchs_state()
    yield
    assert torchs_state() == before and "_register_hook" not in vars(torch.autograd.Function)


@pytest.fixture
def marker():
    marker = Marker()
    marker.start({})
    assert is_marked(WEIGHT * 2)
    yield marker
    marker.stop()


def test_weights_and_random_state_are_bitwise_the_same(tmp_path):
    def train(model, after_step):
        torch.manual_seed(0)
        for _ in range(60):
            inputs = torch.randn(8, 8, requires_grad=True)
            with torch.autocast("cpu"):
                loss = checkpoint(model, inputs, use_reentrant=False).float().square().mean()
            (gradient,) = torch.autograd.grad(loss, inputs, create_graph=True)
            (loss + gradient.square().sum() + checkpoint(model, inputs, use_reentrant=True).mean()).backward()
            with torch.no_grad():
                for each in model.parameters():
                    each -= 0.01 * each.grad
            leak(WEIGHT)
            marked.append(is_marked(loss))
            after_step()
        return [*model.parameters(), torch.get_rng_state()]

    model, marked = nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Tanh()), []
    expected = train(copy.deepcopy(model), lambda: None)
    with LeakMonitor(log_dir=tmp_path) as monitor:
        watched = train(model, monitor.step)
    assert any(marked) and all(map(torch.equal, watched, expected))


def test_a_healthy_run_is_never_marked(monitor):
    for _ in range(200):
        loss = (WEIGHT * 2).sum()
        assert not is_marked(loss)
        loss.backward()
        monitor.step()


def test_a_node_that_backward_makes_keeps_no_other_alive(marker):
    (gradient,) = torch.autograd.grad(WEIGHT.sin().sum(), WEIGHT, create_graph=True)
    assert gradient.grad_fn.metadata == {} and is_marked(WEIGHT * 2)


def test_an_error_in_backward_is_the_same_and_brings_no_warning(marker, recwarn):
    def message():
        result = WEIGHT.exp()
        result.add_(1)
        with pytest.raises(RuntimeError) as caught:
            result.sum().backward()
        return str(caught.value)

    while_marking = message()
    marker.stop()
    assert message() == while_marking and not recwarn


def test_the_users_anomaly_mode_works_and_is_theirs_to_restore(marker):
    with torch.autograd.set_detect_anomaly(True):
        marker.stop()
        marker.start({})
        loss = (WEIGHT * -1).sqrt().sum()
        with pytest.warns(UserWarning, match="sqrt"), pytest.raises(RuntimeError, match="nan"):
            loss.backward()
        marker.stop()
        assert torch.is_anomaly_enabled()
    assert not torch.is_anomaly_enabled()


def test_a_leak_is_named_under_the_users_anomaly_mode(tmp_path):
    with torch.autograd.set_detect_anomaly(True), LeakMonitor(log_dir=tmp_path) as monitor:
        for _ in range(80):
            out = (torch.ones(16384, 4) * WEIGHT).exp()
            out.grad_fn.register_hook(lambda *_, out=out: None)
            monitor.step()
        assert torch.is_anomaly_enabled()
    assert "register_hook" in monitor.findings[0].location.source


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
def test_an_error_inside_a_mark_reaches_the_job_and_ends_the_marking(error, tmp_path, monkeypatch):
    def interrupt(*_, **__):
        raise error

    with pytest.raises(error), LeakMonitor(log_dir=tmp_path) as monitor:
        for _ in range(100):
            if Marker.running:
                monkeypatch.setattr(frames, "nearest_lines", interrupt)
            leak(WEIGHT)
            monitor.step()
    assert Marker.running is None


def test_a_monitor_that_is_dropped_ends_the_marking(tmp_path):
    monitor = LeakMonitor(log_dir=tmp_path)
    for _ in range(100):
        leak(WEIGHT)
        monitor.step()
        if Marker.running:
            break
    assert is_marked(WEIGHT * 2)
    del monitor
    gc.collect()
    assert not is_marked(WEIGHT * 2)


def test_a_second_thread_ends_the_marking(marker):
    thread = threading.Thread(target=list)
    thread.start()
    thread.join()
    assert not is_marked(WEIGHT * 2)


def test_nothing_is_marked_beside_a_pool_and_the_leak_is_still_put_down_to_graphs(tmp_path):
    class Same(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

    def work(_):
        leak(Same.apply(WEIGHT))
        return is_marked(WEIGHT * 2)

    with ThreadPoolExecutor(3) as pool, LeakMonitor(log_dir=tmp_path) as monitor:
        for _ in range(80):
            assert not any(pool.map(work, range(3)))
            monitor.step()
    assert monitor.findings[0].cause == "autograd_graph"


class AnomalyMode:
    def __len__(self):
        return 1

    def __getitem__(self, _):
        return torch._C.is_anomaly_enabled() or Marker.running is not None


@pytest.mark.filterwarnings("ignore:This process")
def test_a_forked_worker_is_not_marking(marker):
    assert is_marked(WEIGHT * 2)
    assert not next(iter(DataLoader(AnomalyMode(), num_workers=1, multiprocessing_context="fork")))


@pytest.mark.slow
def test_compiled_code_is_compiled_as_often_as_without_leakcb(tmp_path):
    output = script(
        LEAK + "from torch._dynamo.utils import counters\n"
        "def train(step):\n"
        "    torch.compiler.reset(), counters.clear(), torch.manual_seed(0)\n"
        "    weight, marked = torch.ones(8, requires_grad=True), 0\n"
        "    eager = torch.compiler.disable(lambda x: x.cos(), recursive=False)\n"
        "    def whole(x):\n"
        "        y = eager((x * weight).sin())\n"
        "        y.register_hook(torch.neg)\n"
        "        y.sum().backward()\n"
        "    early, late = torch.compile(whole, backend='aot_eager'), None\n"
        "    for number in range(70):\n"
        "        early(torch.randn(8)), leak(weight)\n"
        "        marked += Marker.running is not None\n"
        "        if late or marked == 3 or number == 60:\n"
        "            late = late or torch.compile(lambda x: x.tanh() * weight, backend='aot_eager')\n"
        "            late(torch.ones(8))\n"
        "        step()\n"
        "    return marked, (dict(counters['frames']), dict(counters['stats']), weight.grad.tolist())\n"
        "with leakcb.LeakMonitor() as monitor:\n"
        "    marked, watched = train(monitor.step)\n"
        "print(watched)\n"
        "print(marked >= 3, watched == train(lambda: None)[1], torch.is_anomaly_enabled())\n",
        tmp_path,
    )
    assert output.endswith("True True False\n"), output


@pytest.mark.slow
def test_ranks_agree_while_only_one_is_marking(tmp_path):
    output = script(
        LEAK + "import os\n"
        "rank = int(os.fork() == 0)\n"
        "torch.distributed.init_process_group('gloo', f'file://{os.getcwd()}/store', rank=rank, world_size=2)\n"
        "def train(step):\n"
        "    torch.manual_seed(rank)\n"
        "    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8), find_unused_parameters=True)\n"
        "    marked = False\n"
        "    for _ in range(70):\n"
        "        model(torch.randn(4, 8)).square().mean().backward()\n"
        "        rank or leak(model.module.weight)\n"
        "        marked |= torch._C.is_anomaly_enabled()\n"
        "        step()\n"
        "    return marked, model.module.weight.grad\n"
        "with leakcb.LeakMonitor(log_dir='logs') as monitor:\n"
        "    marked, watched = train(monitor.step)\n"
        "same = torch.equal(watched, train(lambda: None)[1])\n"
        "torch.distributed.barrier()\n"
        "rank and os._exit(not same)\n"
        "print(marked, same, os.wait()[1], monitor.findings[0].cause)\n",
        tmp_path,
    )
    assert output.endswith("True True 0 autograd_graph\n"), output

"""Steps and epochs of plain loops."""

import json
import subprocess
import sys

import pytest
from launcher.support import entries, environment, findings, leaks, records, run, write
from skips import hydra_app

pytestmark = pytest.mark.slow

SETUP = """
    import sys, torch
    from torch.utils.data import DataLoader, TensorDataset
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(40 * 256, 64))
    model = torch.nn.Sequential(torch.nn.Linear(64, 512), torch.nn.Tanh(), torch.nn.Linear(512, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
"""
LEAKY = """
    kept = []
    for epoch in range(5):
        for (x,) in DataLoader(data, batch_size=256):
            hidden = model[0](x)
            model[2](hidden).mean().backward()
            optimizer.step()
            kept.append(hidden.detach())
"""


def test_a_healthy_loop_is_counted_and_left_as_it_was(tmp_path):
    source = """
    loader = DataLoader(data, batch_size=256, shuffle=True)
    for epoch in range(3):
        for (x,) in loader:
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
        outputs = []
        with torch.no_grad():
            for (x,) in loader:
                outputs.append(model[0](x))
        score = torch.cat(outputs).mean()
    print(score.item(), model[0].weight.sum().item(), torch.rand(1).item(), type(iter(loader)), len(iter(loader)))
    """
    write(tmp_path, SETUP + source)
    plain = subprocess.check_output([sys.executable, "train.py"], cwd=tmp_path, text=True, env=environment())
    result = run(tmp_path, "--policy", "abort", "train.py")
    assert (result.returncode, result.stdout) == (0, plain)
    assert result.stderr.startswith("leakcb: no leak in 120 steps")
    (record,) = records(tmp_path / "leakcb_logs")
    assert [entry["epoch"] for entry in entries(record, "epoch")] == [1, 2, 3]
    assert not findings(record)


def test_what_counts_as_a_step_and_as_an_epoch(tmp_path):
    source = """
    import itertools, json, weakref
    from leakcb.engine.engine import Engine
    calls, seen = [], {}
    Engine.step = lambda _, phase: calls.append(phase[0])
    Engine.end_epoch = lambda _: calls.append("|")

    def case(name):
        iter(DataLoader([]))  # an epoch that was left by `break` ends at the next event
        seen[name] = "".join(calls)
        calls.clear()

    class Subclass(torch.optim.SGD):
        def step(self):
            super().step()

    four, two = DataLoader(range(4)), DataLoader(range(2))
    for x in four: pass
    case("before training")
    for x in four: optimizer.step()
    for x in two: pass
    case("train and validate")
    other = Subclass(model.parameters(), lr=0.1)
    for x in four: optimizer.step(); other.step()
    case("two optimizers")
    for x in four: other.step()
    case("subclass")
    for x in DataLoader(range(8)):
        if x % 2: other.step()
    case("accumulation")
    for x in four:
        other.step()
        if x == 1:
            for y in two: pass
    case("validation within an epoch")
    for x, y in zip(four, itertools.chain(two, two)): other.step()
    case("a short loader beside a long one")
    for x in four:
        other.step()
        if x == 2: break
    case("break")
    for _ in range(3): next(iter(four)); other.step()
    case("no passes")
    workers = DataLoader(range(3), num_workers=1, persistent_workers=True, multiprocessing_context="fork")
    for _ in range(2):
        for x in workers: other.step()
    case("persistent workers")
    iterator = iter(DataLoader(data))
    batch = weakref.ref(next(iterator)[0])
    iterator = weakref.ref(iterator)
    print(json.dumps([seen, batch() is None, iterator() is None]))
    """
    write(tmp_path, SETUP + source)
    seen, batch_freed, iterator_freed = json.loads(run(tmp_path, "train.py").stdout)
    assert seen == {
        "before training": "pppp",
        "train and validate": "tttt|vv",
        "two optimizers": "tttt|",
        "subclass": "tttt|",
        "accumulation": "vtttt|",
        "validation within an epoch": "ttvvtt|",
        "a short loader beside a long one": "tttt|",
        "break": "ttt|",
        "no passes": "ttt",
        "persistent workers": "ttt|ttt|",
    }
    assert batch_freed
    assert iterator_freed


@hydra_app
def test_a_hydra_app_that_leaks_is_aborted(tmp_path):
    source = """
    import hydra
    @hydra.main(version_base="1.3", config_path=None)
    def main(config):
        print(config.rate)
    """
    body = LEAKY.replace("\n    ", "\n        ")
    write(tmp_path, SETUP + source + body + "\n    main()")
    write(tmp_path, "on_leak: [warn, abort]", "policy.yaml")
    result = run(
        tmp_path, "--policy", "policy.yaml", "--log-dir", "logs", "train.py", "+rate=3", "hydra.job.chdir=true"
    )
    assert result.returncode == 1
    assert result.stdout.startswith("3\n")
    (record,) = records(tmp_path / "logs")
    assert leaks(record) == [("kept[*] in main()", "kept.append(hidden.detach())")]
    assert entries(record, "end")[-1]["outcome"] == "aborted"


def test_a_script_with_its_own_monitor_is_watched_once(tmp_path):
    source = """
    from leakcb import LeakMonitor
    with LeakMonitor(log_dir="own") as monitor:
        for (x,) in monitor.watch(DataLoader(data, batch_size=256)):
            optimizer.step()
    """
    write(tmp_path, SETUP + source)
    result = run(tmp_path, "train.py")
    assert records(tmp_path) == [tmp_path / "own/rank0/record.jsonl"]
    assert result.stderr.count("leakcb:") == 1


def test_compiled_graphs_are_the_same(tmp_path):
    source = """
    graphs = []
    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph
    optimizer = torch.optim.Adam(model.parameters())
    @torch.compile(backend=backend)
    def train(x):
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    for (x,) in DataLoader(data, batch_size=256):
        train(x)
    print(len(graphs), sorted(graphs), model[0].weight.sum().item())
    """
    write(tmp_path, SETUP + source)
    plain = subprocess.check_output([sys.executable, "train.py"], cwd=tmp_path, text=True, env=environment())
    result = run(tmp_path, "train.py")
    assert not plain.startswith("0")
    assert result.stdout == plain
    assert "no leak in 40 steps" in result.stderr


def test_a_script_without_steps_is_sampled_by_time_and_cannot_hide_an_abort(tmp_path):
    source = """
    import time, torch
    frames = []
    try:
        for _ in range(3000):
            frames.append(torch.ones(50_000)[:1])
            time.sleep(0.02)
    except RuntimeError as error:
        print(type(error).__name__, error.findings[0].holder)
    """
    write(tmp_path, source)
    result = run(tmp_path, "--policy", "abort", "train.py")
    assert (result.returncode, result.stdout) == (1, "LeakError frames[*]\n")
    assert leaks(records(tmp_path)[0]) == [("frames[*]", "frames.append(torch.ones(50_000)[:1])")]


def test_data_gathered_before_the_first_step_is_no_growth(tmp_path):
    source = """
    import time
    rows = []
    for _ in range(100):
        rows.append(torch.ones(250_000))
        time.sleep(0.02)
    for row in rows[:20]:
        optimizer.step()
    """
    write(tmp_path, SETUP + source)
    assert run(tmp_path, "train.py").stderr.startswith("leakcb: no leak in 20 steps")


def test_an_out_of_memory_error_before_the_first_step_is_explained(tmp_path):
    write(tmp_path, "import torch\ntorch.empty(1 << 60, dtype=torch.uint8)")
    assert run(tmp_path, "train.py").returncode == 1
    assert entries(records(tmp_path)[0], "oom")[0]["verdict"] == "step_too_big"


def test_a_forked_rank_gets_its_last_verdict(tmp_path):
    source = """
    def train(rank):
        for (x,) in DataLoader(data, batch_size=256):
            optimizer.step()
    torch.multiprocessing.start_processes(train, start_method="fork")
    """
    write(tmp_path, SETUP + source)
    assert "no leak in 40 steps" in run(tmp_path, "train.py").stderr
    (record,) = records(tmp_path)
    assert entries(record, "end")[-1]["outcome"] == "finished"


def test_torchrun_ranks_are_followed_and_the_killed_one_is_told(tmp_path):
    source = """
    import os, time
    torch.distributed.init_process_group("gloo")
    """
    ending = """
    torch.distributed.barrier()
    if torch.distributed.get_rank() == 1:
        os.kill(os.getpid(), 9)
    time.sleep(300)
    """
    write(
        tmp_path, SETUP + source + LEAKY + "    import time; time.sleep(2.1); optimizer.step(); time.sleep(1)" + ending
    )
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    result = run(tmp_path, "-m", "torch.distributed.run", "--nproc-per-node=2", *rendezvous, "train.py")
    assert result.returncode == 1
    first, second = records(tmp_path)
    assert (first.parent.name, second.parent.name, first.parents[1]) == ("rank0", "rank1", second.parents[1])
    assert leaks(first) == leaks(second) == [("kept[*]", "kept.append(hidden.detach())")]
    assert (len(entries(first, "killed")), len(entries(second, "killed"))) == (0, 1)
    assert "rank 1: died" in result.stderr

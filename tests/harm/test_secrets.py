"""Marked secrets are planted all around a job, and then looked for in every file that leakcb writes."""

import argparse
import collections
import logging
import os
import types
import uuid

import fsspec
import pytest
import torch
from runs import block, python, record, script

import leakcb
from leakcb.cli import main
from leakcb.model.secrets import statement, without_credentials

MARK = "Zq7x"

JOB = """
import collections, logging, os, sys, types, torch, leakcb
from leakcb.support import clock

clock.default = clock.SimulatedClock
API_KEY = "Zq7x_assigned"
USERS = ["Zq7x.listed@example.com"]
SETTINGS = {"token": "Zq7x" + "_folded"}
os.environ["JOB_TOKEN"] = "Zq7x_environment"
keys = [API_KEY, *USERS, SETTINGS["token"], os.environ["JOB_TOKEN"], sys.argv[-1]]


class Service:
    def __init__(self):
        self.by_key = {key: [] for key in keys}
        self.fixed = {key: torch.ones(1 << 20) for key in keys}
        self.values = {"note": ["Zq7x_value" * 100]}
        self.attributes = types.SimpleNamespace(**{key: torch.ones(1 << 20) for key in keys})
        self.model = torch.nn.Linear(2, 2)
        setattr(self.model, keys[0], torch.ones(1 << 21))
        setattr(Service, keys[1], torch.ones(1 << 21))
        self.by_number = {4111_1111_1111_1111 + n: torch.ones(1 << 18) for n in range(3)}

    def handle(self, key, password):
        connect(password="Zq7x_above")
        self.by_key[key].append(torch.ones(50_000))  # Zq7x_comment
        connect(password="Zq7x_below")
        logging.getLogger(key).addHandler(logging.NullHandler())


def connect(password):
    return None


def serve(monitor):
    for step in range(120):
        batch = {key: torch.ones(8, 4000 if step == 119 else 4) for key in keys}
        service.handle(keys[0], "Zq7x_argument")
        if step == 119:
            torch.empty(1 << 50, dtype=torch.uint8)
        monitor.step()


service = Service()
try:
    with leakcb.LeakMonitor("snapshot", log_dir="logs", on_growing=["warn", "snapshot"]) as monitor:
        serve(monitor)
except RuntimeError:
    print("holders:", [each.holder for each in monitor.findings])
"""


def files_with_the_mark(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert {"record.jsonl", "page.html"} <= {path.name for path in files}
    return [path.name for path in files for mark in (MARK, "4111111") if mark.encode() in path.read_bytes()]


def test_no_file_and_no_message_has_a_secret(tmp_path):
    output = script(JOB, tmp_path)
    assert "service.by_key[*][*]" in output
    logs = tmp_path / "logs"
    assert record(logs, "oom") and record(logs, "holders") and list(logs.rglob("snapshots/*.json"))
    main(["report", str(logs), "--html", str(logs / "page.html")])
    assert files_with_the_mark(logs) == []
    assert MARK not in output


def test_nor_under_the_launcher(tmp_path):
    job = JOB.partition("try:")[0] + "model = torch.nn.Linear(2, 2)\noptimizer = torch.optim.SGD(model.parameters())\n"
    (tmp_path / "job.py").write_text(job + "serve(types.SimpleNamespace(step=optimizer.step))\n")
    command = ("-m", "leakcb", "run", "--policy", "snapshot", "--log-dir", "logs", "job.py", "--token", "Zq7x_argv")
    code, _ = python(*command, cwd=tmp_path, OTHER_TOKEN="Zq7x_inherited")
    logs = tmp_path / "logs"
    assert code == 1 and record(logs, "finding") and record(logs, "oom")
    main(["report", str(logs), "--html", str(logs / "page.html")])
    assert files_with_the_mark(logs) == []


def holders():
    return {row.holder.partition(" in ")[0] for row in leakcb.census().rows}


def test_keys_that_the_code_spells_are_shown():
    history = {"loss": block(), "Loss/train": block(), "mAP@50": None}
    history["mAP@50"] = block()
    splits = {name: block() for name in ("train", "val")}
    by_keyword = collections.OrderedDict(logits=block())
    settings = argparse.Namespace()
    settings.mask = block()
    shown = {"history['loss']", "history['Loss/train']", "history['mAP@50']", "splits['val']", "by_keyword['logits']"}
    assert holders() >= {*shown, "settings.mask"}
    del history, splits, by_keyword


def test_the_names_of_modules_and_parameters_are_shown():
    name = f"m{uuid.uuid4().hex[:8]}"
    model = torch.nn.ModuleDict({name: torch.nn.Sequential(torch.nn.Linear(2, 2))})
    average = {key: block() for key in model.state_dict()}
    outputs = {key: block() for key, _ in model.named_modules() if key}
    assert holders() >= {f"average['{name}.0.weight']", f"outputs['{name}.0']"}
    del average, outputs


def test_keys_from_data_are_hidden_but_the_caller_of_why_alive_gets_them():
    user = f"u{uuid.uuid4().hex[:8]}"
    cache, record = {user: block()}, types.SimpleNamespace(**{user: block()})
    assert holders() >= {"cache[*]", "record.*"}
    assert leakcb.why_alive(cache[user])[0].startswith(f"cache['{user}']")
    del record


def test_ignore_still_matches_a_hidden_key(tmp_path):
    user = f"u{uuid.uuid4().hex[:8]}"
    kept = {user: []}
    with leakcb.LeakMonitor(log_dir=tmp_path, ignore=[user]) as monitor:
        for _ in range(100):
            kept[user].append(block())
            monitor.step()
    assert monitor.findings == []


@pytest.mark.parametrize("password", ["Zq7x", "a/Zq7x+b", "p@Zq7x", "a%40Zq7x"])
def test_a_password_in_the_log_folders_url(password, caplog, capsys, tmp_path):
    url, kept = f"memory://alice:{password}@{uuid.uuid4().hex}/runs", []
    with caplog.at_level(logging.DEBUG, "leakcb"), leakcb.LeakMonitor("snapshot", log_dir=url) as monitor:
        for _ in range(100):
            kept.append(block())
            monitor.step()
    store, folder = fsspec.core.url_to_fs(url)
    assert len(store.find(folder)) >= 3
    assert [name for name in store.find(folder) if MARK.encode() in store.cat(name)] == []
    for options in (["--json"], ["--html", str(tmp_path / "page.html")]):
        assert main(["report", url, *options]) == 1
    assert main(["report", f"{url}/missing"]) == 2
    store.rm(folder, recursive=True)
    assert "memory://alice:***@" in caplog.text
    assert MARK not in "".join([caplog.text, *capsys.readouterr(), (tmp_path / "page.html").read_text()])


def test_a_url_that_is_refused_is_masked_in_the_error():
    with pytest.raises(ValueError, match=r"nothing://alice:\*\*\*@host"):
        leakcb.LeakMonitor(log_dir=f"nothing://alice:{MARK}@host{os.sep}runs")


@pytest.mark.parametrize(
    ("url", "masked"),
    [
        ("sftp://alice:pw@host:22/runs", "sftp://alice:***@host:22/runs"),
        ("simplecache::ftp://a:b@host/x", "simplecache::ftp://a:***@host/x"),
        ("https://token@host/runs", "https://***@host/runs"),
        ("az://runs/a?sv=1&sig=abc", "az://runs/a?***"),
        ("abfs://container@account/runs", None),
        ("hdfs://host:8020/runs", None),
        ("s3://bucket/runs", None),
    ],
)
def test_urls(url, masked):
    assert without_credentials(f"in {url}; see there") == f"in {masked or url}; see there"


@pytest.mark.parametrize(
    ("line", "kept"),
    [
        ('  kept["a#b"].append(x)  # why', 'kept["a#b"].append(x)'),
        ("kept.append(f(  # why", "kept.append(f("),
        ("x, y))  # why", "x, y))"),
        ('login("pw"); kept.append(x)', 'login("***"); kept.append(x)'),
        ("pin = 4111222233; kept.append(x[0])", 'pin = "***"; kept.append(x[0])'),
        ('kept.append("a;b")', 'kept.append("a;b")'),
        ('kept.append(get("https://a:pw@host"))', 'kept.append(get("https://a:***@host"))'),
    ],
)
def test_only_the_statement_is_kept_of_a_line(line, kept):
    assert statement(line) == kept


def test_a_policy_that_is_given_as_a_url_is_refused_without_its_password():
    with pytest.raises(FileNotFoundError, match=r"memory://me:\*\*\*@store/policy.yaml: this is a URL"):
        leakcb.LeakMonitor("memory://me:hunter2@store/policy.yaml")

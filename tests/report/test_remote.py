"""Log folders and checkpoints at fsspec URLs, and the curves in the Trainer's own TensorBoard."""

import json
import os
import pickle
import time
import uuid
from pathlib import Path

import fsspec
import lightning.pytorch as pl
import pytest
import torch
from cluster.loops import STOP, Net
from cluster.trainers import Module, hugging_face, lightning, loader
from report import bucket
from runs import ROOT, block, python
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from leakcb import LeakCallback, LeakError, LeakMonitor
from leakcb.cli import main
from leakcb.record import lines as record

pytestmark = pytest.mark.filterwarnings("ignore")
FULL = {"memory_limit": "1MiB", **STOP}
fsspec.register_implementation("bucket", bucket.Bucket, clobber=True)


@pytest.fixture(autouse=True)
def objects(tmp_path, monkeypatch):
    for name in ("objects", "work"):
        (tmp_path / name).mkdir()
    monkeypatch.setenv("TEST_BUCKET", str(tmp_path / "objects"))
    monkeypatch.chdir(tmp_path / "work")
    yield tmp_path / "objects"
    bucket.responsive.set()


@pytest.fixture
def url():
    return f"memory://{uuid.uuid4().hex}"


def files(url):
    system, path = fsspec.core.url_to_fs(str(url))
    return {name.removeprefix(f"{path}/"): system.open(name).read() for name in system.find(path)}


def curve(url, tmp_path, folder=""):
    """The steps of the host's curve in one TensorBoard run."""
    copy = tmp_path / uuid.uuid4().hex
    copy.mkdir()
    for name, data in files(url).items():
        if os.path.dirname(name) == folder and "tfevents" in name:
            (copy / os.path.basename(name)).write_bytes(data)
    events = EventAccumulator(str(copy)).Reload()
    return [point.step for point in events.Scalars("memory/host/used")] if events.Tags()["scalars"] else []


def report(capsys, *arguments):
    capsys.readouterr()
    return main(["report", *arguments, "--json"]), json.loads(capsys.readouterr().out)["runs"]


@pytest.mark.parametrize("place", ["bucket://runs/a", "memory://runs/a/"])
def test_a_plain_loop_writes_everything_to_the_url(place, tmp_path, capsys):
    def note(event):
        (event.log_dir / "note.txt").write_text(str(event.log_dir))

    kept = []
    with LeakMonitor(log_dir=place, on_leak=["snapshot", note]) as monitor:
        for _ in range(8):
            for _ in monitor.watch(range(30)):
                kept.append(block())
    place = place.rstrip("/")
    assert not os.listdir()
    assert files(place)["note.txt"].decode() == place
    (snapshot,) = [json.loads(data) for name, data in files(place).items() if name.startswith("rank0/snapshots/")]
    assert snapshot["findings"][0]["holder"].startswith("kept[*]")
    assert curve(place, tmp_path, "rank0")[-1] == 240
    for where in (place, place.rpartition("/")[0], f"{place}/rank0", f"{place}/rank0/record.jsonl"):
        code, (run,) = report(capsys, where, "--html", str(tmp_path / "page.html"))
        assert (code, run["log_dir"], run["state"]) == (1, place, "finished")


def test_a_second_attempt_overwrites_nothing_and_old_snapshots_go(capsys):
    for _ in range(2):
        monitor = pickle.loads(pickle.dumps(LeakMonitor(log_dir="bucket://b", on_oom=[{"snapshot": {"keep": 2}}])))
        for _ in range(3):
            with pytest.raises(MemoryError), monitor:
                for _ in range(10):
                    monitor.step()
                raise MemoryError
    assert len(report(capsys, "bucket://b")[1]) == 2
    assert [name[:4] for name in sorted(files("bucket://b/rank0-attempt2/snapshots"))] == ["0001", "0003"]


def test_a_stalled_store_holds_up_no_step_and_loses_nothing(capsys):
    bucket.responsive.clear()
    with LeakMonitor(log_dir="bucket://b", memory_limit="1MiB", on_pressure=["snapshot"]) as monitor:
        start = time.monotonic()
        for _ in range(100):
            monitor.step()
        assert time.monotonic() - start < 8
        bucket.responsive.set()
    assert report(capsys, "bucket://b")[1][0]["step"] == 100
    assert files("bucket://b/rank0/snapshots")


@pytest.mark.contained_failure
def test_a_store_that_fails_for_a_while_gives_one_warning_and_then_gets_everything(objects, caplog):
    objects.rmdir()
    monitor = LeakMonitor(log_dir="bucket://b")
    for stage in range(3):
        if stage == 2:
            objects.mkdir()
        monitor.step()
        monitor.close()
    assert caplog.text.count("access denied") == 1
    assert files("bucket://b")["rank0/record.jsonl"].count(b'"type":"end"') == 3


def test_a_long_record_is_thinned(monkeypatch, capsys):
    monkeypatch.setattr(record, "MAX_BYTES", 1000)
    monkeypatch.setattr(record, "_OTHERS", 3)
    monitor = LeakMonitor(log_dir="bucket://b")
    for _ in range(10):
        monitor.step()
        monitor.close()
    assert files("bucket://b")["rank0/record.jsonl"].count(b'"type":"end"') < 10
    assert report(capsys, "bucket://b")[1][0]["state"] == "finished"


@pytest.mark.parametrize(("protocol", "advice"), [("nowhere", "unknown protocol 'nowhere'"), ("absent", "Install it")])
def test_a_url_without_a_driver_is_refused_with_the_way_out(protocol, advice, capsys):
    fsspec.register_implementation("absent", "absent_driver.System", clobber=True, errtxt="Install it")
    for make in (LeakMonitor, LeakCallback):
        with pytest.raises(ValueError, match=f"{advice}.*local folder"):
            make(log_dir=f"{protocol}://b")
    assert main(["report", f"{protocol}://b"]) == 2
    with pytest.raises(SystemExit, match="2"):
        main(["run", "--log-dir", f"{protocol}://b", __file__])
    assert capsys.readouterr().err.count(advice) == 2


def test_the_report_says_why_a_url_cannot_be_read(objects, capsys):
    assert main(["report", "bucket://b"]) == 2
    assert "does not exist" in capsys.readouterr().err
    objects.rmdir()
    assert main(["report", "bucket://b"]) == 2
    assert "access denied" in capsys.readouterr().err


@pytest.mark.parametrize("prefix", ["", "file://"])
def test_an_event_has_a_path_for_a_local_folder(prefix, tmp_path):
    events = []
    with LeakMonitor(log_dir=f"{prefix}{tmp_path}", memory_limit="1MiB", on_pressure=[events.append]) as monitor:
        monitor.step()
    assert isinstance(events[0].log_dir, Path)
    assert events[0].log_dir == tmp_path


@pytest.mark.parametrize("steps", [0, 5])
def test_the_launcher_notes_a_kill_in_the_store(steps, tmp_path, capsys):
    # A driver is found through its package's entry point, in the launcher and in the script alike.
    (package := tmp_path / "site/bucket-1.dist-info").mkdir(parents=True)
    (package / "METADATA").write_text("Name: bucket\nVersion: 1\n")
    (package / "entry_points.txt").write_text("[fsspec.specs]\nbucket = report.bucket:Bucket\n")
    loop = "import torch\nsgd = torch.optim.SGD([torch.ones(1)], 1)\nfor _ in range(5): sgd.step()\n" * bool(steps)
    Path("job.py").write_text(f"import os, time\n{loop}time.sleep(1)\nos.kill(os.getpid(), 9)")
    path = os.pathsep.join(map(str, [tmp_path / "site", ROOT / "tests", ROOT]))
    code, output = python("-m", "leakcb", "run", "--log-dir", "bucket://b", "job.py", cwd=".", PYTHONPATH=path)
    assert (code, os.listdir()) == (-9, ["job.py"]), output
    assert [run["state"] for run in report(capsys, "bucket://b")[1]] == ["killed"]
    assert b'"killed"' in files("bucket://b")["rank0/record.jsonl"]


def test_a_lightning_logger_at_a_url_gets_the_curves_once(url, tmp_path):
    lightning(LeakCallback(), logger=pl.loggers.TensorBoardLogger(url)).fit(Module(), loader(20))
    assert curve(url, tmp_path, "lightning_logs/version_0/rank0")[-1] == 20
    assert not curve(url, tmp_path, "lightning_logs/version_0")
    assert not os.listdir()


@pytest.mark.parametrize("remote", [True, False])
@pytest.mark.parametrize("framework", ["lightning", "transformers"])
def test_the_trainers_tensorboard_gets_the_curves_when_leakcb_has_its_own_folder(
    framework, remote, url, tmp_path, monkeypatch
):
    theirs, callback = url if remote else str(tmp_path / "theirs"), LeakCallback(log_dir="own")
    if framework == "lightning":
        lightning(callback, logger=pl.loggers.TensorBoardLogger(theirs, "", "")).fit(Module(), loader(20))
    else:
        train_hugging_face(callback, theirs, monkeypatch)
    assert curve(theirs, tmp_path)
    assert curve("own", tmp_path, "rank0")[-1] == 20


def train_hugging_face(callback, logging_dir, monkeypatch, report_to=("tensorboard",)):
    monkeypatch.setenv("TENSORBOARD_LOGGING_DIR", logging_dir)
    trainer = hugging_face(Net(), callback, rows=40, report_to=list(report_to))
    trainer.args.logging_dir = logging_dir  # where transformers 4 looks
    trainer.train()


def test_a_hugging_face_logging_dir_at_a_url_gets_the_curves(url, tmp_path, monkeypatch):
    train_hugging_face(LeakCallback(), url, monkeypatch)
    assert curve(url, tmp_path, "rank0")[-1] == 20


def test_a_trainers_url_without_a_driver_gives_way_to_a_local_folder(monkeypatch, caplog):
    train_hugging_face(LeakCallback(), "nowhere://b", monkeypatch, report_to=())
    assert "unknown protocol" in caplog.text
    assert list(Path("leakcb_logs").rglob("record.jsonl"))


@pytest.mark.parametrize("log_dir", [None, "own"])
@pytest.mark.parametrize("named_by", ["default_root_dir", "logger", "dirpath"])
def test_the_checkpoint_goes_where_the_trainers_own_would(named_by, log_dir, url):
    callbacks, options = [LeakCallback(log_dir=log_dir, **FULL)], {"default_root_dir": url}
    if named_by == "logger":
        options = {"logger": pl.loggers.TensorBoardLogger(url)}
    elif named_by == "dirpath":
        callbacks, options = [*callbacks, pl.callbacks.ModelCheckpoint(url)], {"enable_checkpointing": True}
    with pytest.raises(LeakError):
        lightning(*callbacks, **options).fit(Module(), loader(20))
    (name,) = [name for name in files(url) if name.endswith(".ckpt")]
    with fsspec.open(f"{url}/{name}") as file:
        assert torch.load(file, weights_only=True)["global_step"] == 1
    assert not list(Path().rglob("*.ckpt"))

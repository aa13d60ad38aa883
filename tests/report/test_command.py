import json
import os
import socket
import subprocess
import sys
import time
from importlib.metadata import version

import pytest
from report.records import STORED, end, entry, finding, hostile, killed, sample, write

from leakcb.cli import main
from leakcb.model.sizes import MIB

LEAKY_LOOP = """
import sys, time, torch, leakcb
weight, losses = torch.ones(256, 256, requires_grad=True), []
monitor = leakcb.LeakMonitor(log_dir=sys.argv[1])
for _ in range(2000):
    losses.append((weight * 2).sin().sum())
    monitor.step()
    time.sleep(0.01)
    if any(finding.status == "leak" for finding in monitor.findings):
        break
print(flush=True)
input()
"""


@pytest.fixture
def report(capsys):
    def run(*arguments):
        code = main(["report", *map(str, arguments)])
        return code, *capsys.readouterr()

    return run


def test_the_text_of_a_stored_run(report, monkeypatch):
    monkeypatch.chdir(STORED.parent)
    assert report("format1") == (
        1,
        """\
leakcb: 1 leak

format1 (run 20261225-070752-0a05)
  Aborted by the policy at step 141, 14 s into the run

  memory leak on the host, +995 KiB per step since step 4; out of memory in about 270 steps (26 s)
    Held by  previews[*]   141 tensors, 136 MiB (estimated from a sample)
    At       train.py:15   previews.append(output.detach())
    Why      previews gains tensors and nothing removes them.
    Fix      Clear it once it has been used, cap it with deque(maxlen=...), or keep a running summary.
    Seen     growing at step 47, leak at step 141

  memory    start      end     peak    limit
  host    231 MiB  411 MiB  411 MiB  751 MiB
""",
        "",
    )


def test_the_json_shape_is_public(report, tmp_path):
    write(tmp_path, finding(10), end(), rank=1, ranks=2)
    code, out, _ = report(tmp_path, "--json", "--html", tmp_path / "new" / "page.html")
    told = {"status": "leak", "cause": "autograd_graph", "memory": "host", "holder": "kept[*]", "ranks": [1]}
    told |= {"location": {"file": "train.py", "line": 7, "source": "kept.append(loss)", "hint": False}}
    told |= {"bytes_per_step": 1 << 20, "steps_to_oom": None, "explanation": "It is kept.", "fix": "Drop it."}
    run = {"run": "run1", "log_dir": str(tmp_path), "verdict": "leak", "state": "finished", "step": 100}
    run |= {"ranks": 2, "ranks_read": 1, "findings": [told], "memory": {}, "growth": [], "missing": []}
    assert (code, json.loads(out)) == (1, {"format": 1, "verdict": "leak", "runs": [run], "unreadable": []})


@pytest.mark.parametrize(
    ("entries", "code", "headline"),
    [
        ([end()], 0, "no leak"),
        ([end(9, "error")], 0, "no leak, but an error ended the run"),
        ([finding(5, "growing"), end()], 0, "no leak; 1 finding growing"),
        ([finding(5), finding(50, "resolved"), end()], 0, "no standing leak; 1 finding resolved"),
        ([finding(5), finding(50, "resolved", number=2), end()], 1, "1 leak; 1 other finding resolved"),
        ([finding(5, "growing"), killed(9)], 1, "a leak: growing memory ended the run"),
        ([killed(9, signal=None, location=None)], 0, "no leak found, but the run was killed"),
    ],
)
def test_headline_and_exit_code(report, tmp_path, entries, code, headline):
    write(tmp_path, *entries)
    result = report(tmp_path)
    assert (result[0], result[1].split("\n")[0]) == (code, f"leakcb: {headline}")


def test_a_kill_shows_the_line_that_was_running(report, tmp_path):
    write(tmp_path, killed(9))
    expected = (
        "killed by SIGKILL with 990 MiB in use; the limit was 1,000 MiB\n    At       train.py:9   for item in big:"
    )
    assert expected in report(tmp_path)[1]


@pytest.mark.parametrize(("name", "message"), [("absent", "does not exist"), ("", "there is no record.jsonl under")])
def test_no_run_is_exit_code_2(report, tmp_path, name, message):
    code, out, error = report(tmp_path / name)
    assert (code, out) == (2, "")
    assert message in error


def test_a_page_that_cannot_be_written_is_exit_code_2(report, tmp_path):
    code, _, error = report(STORED, "--html", tmp_path)
    assert code == 2
    assert f"cannot write {tmp_path}" in error


@pytest.mark.parametrize(("entries", "code"), [([], 2), ([finding(5)], 1)])
def test_an_unreadable_rank_never_passes_the_gate(report, tmp_path, entries, code):
    write(tmp_path, *entries, end(), ranks=2)
    write(tmp_path, rank=1, ranks=2).write_text("")
    result = report(tmp_path)
    assert result[0] == code
    assert "1 record could not be read" in result[1]
    assert "only 1 of 2 ranks" in result[1]


def test_a_leak_in_an_early_attempt_fails_the_gate_unless_it_is_left_out_aloud(report, tmp_path):
    write(tmp_path, finding(5), end())
    for attempt in range(2, 13):
        write(tmp_path, end(), attempt=attempt)
    code, out, _ = report(tmp_path)
    assert (code, out.split("\n")[0]) == (1, "leakcb: a leak in 1 of 12 runs")
    assert "kept[*]" in out
    code, out, _ = report(tmp_path, "--latest")
    assert code == 0
    assert "Left out: 11 earlier runs, 1 with a leak." in out
    assert "attempt 12" in out


def test_a_thousand_ranks_do_not_flood(report, tmp_path):
    for rank in range(1000):
        own = [finding(5, "growing", number=2, holder=f"shard{rank}")]
        shared = [finding(5, memory=f"cuda:{rank % 8}")] * (rank != 500)
        write(tmp_path, *shared, *own, killed(9) if rank % 2 else end(), rank=rank, ranks=1000)
    code, out, _ = report(tmp_path)
    assert code == 1
    assert out.count("kept[*]") == 1
    assert "ranks 0-499, 501-999: memory leak" in out
    assert "500 ranks (1, 3, 5, 7, 9, 11, ...): killed by SIGKILL" in out
    assert "and 991 more findings" in out
    assert len(out.split("\n")) < 100


def test_text_from_a_record_cannot_steer_the_terminal(report, tmp_path):
    hostile(tmp_path / "\x1b[31m")
    _, out, _ = report(tmp_path)
    assert r"\x1b[2J\u202e" in out
    assert all(line.isprintable() and not line.lstrip().startswith("forged") for line in out.split("\n"))


def test_it_needs_no_framework_and_no_unicode_terminal(tmp_path):
    write(tmp_path, finding(5, holder="損失"), end())
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['torch', 'lightning', 'tensorboard']));"
        "from leakcb.cli import main; print(main(sys.argv[1:]))"
    )
    command = [sys.executable, "-c", script, "report", tmp_path, "--html", tmp_path / "page.html"]
    out = subprocess.check_output(command, env={**os.environ, "PYTHONIOENCODING": "ascii"}, text=True)
    assert r"\u640d\u5931" in out
    assert out.endswith("\n1\n")
    assert "損失" in (tmp_path / "page.html").read_text(encoding="utf-8")


def test_a_real_run_while_it_lives_and_after_a_kill(report, tmp_path):
    (tmp_path / "train.py").write_text(LEAKY_LOOP)
    command = [sys.executable, tmp_path / "train.py", tmp_path / "logs"]

    def judge():
        code, out, _ = report(tmp_path / "logs", "--json")
        return (code, json.loads(out)["runs"][0]["state"]) if out else None

    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        deadline = time.monotonic() + 30  # the record is written on a thread
        while judge() != (1, "running") and time.monotonic() < deadline:
            time.sleep(0.1)
        assert judge() == (1, "running")
        child.kill()
    assert judge() == (1, "killed")


def test_a_reading_that_could_not_be_had_stands_beside_the_verdict(report, tmp_path):
    write(tmp_path, *[entry("missing", step, subject="cuda memory") for step in (1, 2)], end(), ranks=2)
    write(tmp_path, end(), rank=1, ranks=2)
    code, out, _ = report(tmp_path)
    assert (code, out.splitlines()[0]) == (0, "leakcb: no leak; cuda memory could not be measured")
    assert json.loads(report(tmp_path, "--json")[1])["runs"][0]["missing"] == ["cuda memory"]
    write(tmp_path, end(), attempt=2)
    assert report(tmp_path)[1].splitlines()[0] == "leakcb: no leak in 2 runs; cuda memory could not be measured"


def test_the_verdict_on_several_runs_counts_those_that_died(report, tmp_path):
    write(tmp_path, killed(9, signal=None, location=None))
    write(tmp_path, end(), attempt=2)
    assert report(tmp_path)[1].splitlines()[0] == "leakcb: no leak in 2 runs, though 1 died"


def test_a_run_that_has_only_started_has_no_verdict(report, tmp_path):
    path = write(tmp_path, host=socket.gethostname(), pid=os.getpid(), time=time.time())
    path.write_text(path.read_text().splitlines(keepends=True)[0])
    code, out, _ = report(tmp_path)
    assert (code, out.splitlines()[0]) == (0, "leakcb: no verdict yet, as no step was recorded")
    assert "Still running with no step recorded yet" in out


def test_the_levels_of_each_memory_are_the_highest_of_all_ranks(report, tmp_path):
    def marked(step, used, peak, mapped):
        return sample(step, used * MIB, **{"host/peak": peak * MIB, "host/mapped_files": mapped * MIB})

    write(tmp_path, marked(1, 100, 190, 80), marked(2, 120, 400, 100), marked(3, 110, 400, 10), end(), ranks=2)
    write(tmp_path, sample(1, 105 * MIB, **{"cuda:1/allocated": 5, "shm/used": 9}), end(), rank=1, ranks=2)
    assert json.loads(report(tmp_path, "--json")[1])["runs"][0]["memory"] == {
        "host": {"start": 105 * MIB, "end": 110 * MIB, "peak": 300 * MIB, "limit": 1000 * MIB},
        "cuda:1": {"start": 5, "end": 5, "peak": 5, "limit": None},
    }


UNJUDGED = {"memory": "host", "holder": "a", "bytes": MIB, "reason": "growing", "ignored": False, "unjudged": True}


@pytest.mark.parametrize(
    ("entries", "failing"),
    [
        ([end()], []),
        ([finding(5), end()], ["leak"]),
        ([finding(5, "growing"), end()], ["growing"]),
        ([entry("unexplained", 9, memory="host", bytes=MIB), end()], ["unexplained"]),
        ([entry("growth", 9, rows=[UNJUDGED]), end()], ["unexplained"]),
        ([entry("oom", 3, verdict="step_too_big", message=""), end(3, "oom")], ["oom"]),
        ([killed(9)], ["oom"]),
        ([killed(9, used=100 * MIB)], []),
    ],
)
def test_fail_on_chooses_what_fails(report, tmp_path, entries, failing):
    write(tmp_path, *entries)
    words = ["leak", "growing", "unexplained", "oom"]
    assert [word for word in words if report(tmp_path, "--fail-on", word)[0]] == failing
    assert report(tmp_path, "--fail-on", ",".join(words))[0] == len(failing)


@pytest.mark.parametrize("words", ["leek", "leak,", ""])
def test_fail_on_refuses_an_unknown_word(report, capsys, words):
    with pytest.raises(SystemExit, match="2"):
        report(STORED, "--fail-on", words)
    assert "give some of leak,growing,unexplained,oom" in capsys.readouterr().err


@pytest.mark.parametrize(("outcome", "has_forecast"), [("finished", False), ("aborted", True)])
def test_a_finished_run_gets_no_forecast(report, tmp_path, outcome, has_forecast):
    write(tmp_path, finding(5, steps_to_oom=300), end(9, outcome))
    assert ("out of memory in" in report(tmp_path)[1]) == has_forecast


def test_the_version(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"leakcb {version('leakcb')}\n"

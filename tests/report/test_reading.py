import json
import os
import socket
import subprocess
import sys
import time

import pytest
from report.records import STORED, end, entry, finding, killed, sample, write

from leakcb.model.sizes import MIB
from leakcb.record.entries import MAX_DEPTH, MAX_FILE_BYTES, RecordError
from leakcb.report.reading import read_run

SOON = {"steps_to_oom": 5000, "seconds_to_oom": 60.0}


def append(path, data):
    with path.open("ab") as file:
        file.write(data)


@pytest.mark.parametrize("part", ["..", "", "rank0", "rank0/record.jsonl"])
def test_the_stored_format_1_record_opens_from_any_level(part):
    [attempt] = read_run(STORED / part).attempts
    assert (attempt.verdict, attempt.state, attempt.step) == ("leak", "aborted", 141)
    [group] = attempt.groups
    assert group.worst.finding.holder == "previews[*]"
    assert group.worst.finding.location.source == "previews.append(output.detach())"
    assert group.worst.changes == [(47, "growing"), (141, "leak")]


def test_a_record_opens_wherever_its_last_line_is_torn(tmp_path):
    path = write(tmp_path, finding(10))
    whole, last = path.read_bytes(), json.dumps(finding(20, "resolved", holder="é"), ensure_ascii=False).encode()
    for cut in range(len(last)):
        path.write_bytes(whole + last[:cut])
        assert read_run(tmp_path).verdict == "leak"


@pytest.mark.parametrize("between", [b"", b"\n"])
def test_the_launchers_entry_is_read_after_a_torn_line(tmp_path, between):
    append(write(tmp_path), b'{"type":"sample","ti' + between + json.dumps(killed(5)).encode() + b"\n")
    [attempt] = read_run(tmp_path).attempts
    assert attempt.state == "killed"
    assert attempt.ranks[0].last["killed"]["location"]["line"] == 9


def test_unknown_types_and_fields_are_skipped(tmp_path):
    later = finding(10)
    later["finding"]["novelty"] = later["novelty"] = [1]
    write(tmp_path, {"type": "novelty"}, later, end())
    assert read_run(tmp_path).verdict == "leak"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"{oops", "line 3, is damaged"),
        (b"[]", "line 3, is damaged"),
        (json.dumps(finding(1, bytes_per_step="many")).encode(), "bytes_per_step is missing or has a wrong value"),
        (json.dumps(finding(1, steps_to_oom=float("inf"))).encode(), "steps_to_oom is missing or has a wrong value"),
        (json.dumps(finding(1, "odd")).encode(), "status is missing or has a wrong value"),
        (b"[]" * 4_000_000, "line 3, is over 256 KiB"),
        (b"\n" * 4_000_000, "over 100,000 lines"),
        (b"[" * 200_000, f"nested more than {MAX_DEPTH} deep"),
        (b'{"a\\\\":' * 100, f"nested more than {MAX_DEPTH} deep"),
    ],
    ids=range(9),
)
def test_a_bad_line_in_the_middle_is_refused(tmp_path, line, message):
    append(write(tmp_path), line + b"\n" + json.dumps(end()).encode())
    with pytest.raises(RecordError, match=message):
        read_run(tmp_path)


def test_brackets_in_text_are_not_nesting(tmp_path):
    write(tmp_path, finding(1, holder='"' + "[" * 100), end())
    assert read_run(tmp_path).attempts[0].groups[0].worst.finding.holder == '"' + "[" * 100


def test_an_oversized_file_is_refused(tmp_path):
    os.truncate(write(tmp_path), MAX_FILE_BYTES + 1)
    with pytest.raises(RecordError, match=r"over 16\.0 MiB"):
        read_run(tmp_path)


def test_a_newer_format_is_refused(tmp_path):
    write(tmp_path, format=2, pid="a field that has changed")
    with pytest.raises(RecordError, match=r"has format 2.*upgrade leakcb"):
        read_run(tmp_path)


def test_a_pickle_is_refused_and_never_run(tmp_path):
    (tmp_path / "record.jsonl").write_text(f"cos\nmkdir\n(V{tmp_path / 'ran'}\ntR.")
    with pytest.raises(RecordError, match="is not a run record"):
        read_run(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_refused_without_waiting(tmp_path):
    os.mkfifo(tmp_path / "record.jsonl")
    with pytest.raises(RecordError, match="not a regular file"):
        read_run(tmp_path)


def test_linked_runs_are_read_once(tmp_path):
    write(tmp_path / "elsewhere", finding(1), end())
    logs = tmp_path / "logs"
    logs.mkdir()
    for name, target in (("a", tmp_path / "elsewhere"), ("latest", logs / "a"), ("loop", logs)):
        (logs / name).symlink_to(target)
    assert [attempt.verdict for attempt in read_run(logs).attempts] == ["leak"]


def test_ranks_are_grouped_by_run_id_whatever_their_folders_are_called(tmp_path):
    write(tmp_path, end(), run="old")
    write(tmp_path, end(), attempt=2, run="new", ranks=2)
    write(tmp_path, end(), rank=1, run="new", ranks=2)
    assert [len(attempt.ranks) for attempt in read_run(tmp_path).attempts] == [1, 2]


def test_a_process_on_this_host_is_running_until_it_is_killed(tmp_path):
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as child:
        write(
            tmp_path,
            end(),
            entry("stage", 100, name="test"),
            host=socket.gethostname(),
            pid=child.pid,
            time=time.time(),
        )
        assert read_run(tmp_path).attempts[0].state == "running"
        child.kill()
    assert read_run(tmp_path).attempts[0].state == "killed"


def test_a_reused_process_number_is_not_the_run(tmp_path):
    write(tmp_path, host=socket.gethostname(), pid=os.getpid())
    assert read_run(tmp_path).attempts[0].state == "killed"


@pytest.mark.parametrize(("age", "state"), [(5, "running"), (3600, "unknown")])
def test_a_run_on_another_host_is_judged_by_its_last_entry(tmp_path, age, state):
    write(tmp_path, {**sample(1), "time": time.time() - age})
    assert read_run(tmp_path).attempts[0].state == state


@pytest.mark.parametrize(
    ("entries", "verdict"),
    [
        ([end()], "clean"),
        ([finding(10, "growing"), end()], "growing"),
        ([finding(10), finding(50, "resolved"), end()], "resolved"),
        ([finding(10), finding(50, "resolved"), finding(70), end()], "leak"),
        ([finding(10), finding(50, "resolved", number=2), end()], "leak"),
        ([finding(10, "growing", steps_to_oom=15), end(10, "aborted")], "leak"),
        ([finding(10, "growing", steps_to_oom=15), end(10, "error")], "growing"),
        ([finding(10, "growing"), killed(20)], "leak"),
        ([finding(10, "growing"), killed(20, used=1000, signal=15)], "growing"),
        ([finding(10, "growing", **SOON), sample(11, 150 * MIB)], "growing"),
        ([finding(10, "growing", **SOON), sample(11, 800 * MIB)], "leak"),
        ([finding(10, "growing", **SOON), sample(11, 150 * MIB), end(11, "aborted")], "leak"),
        ([finding(10, "growing"), sample(11, 950 * MIB)], "growing"),
        ([killed(20)], "clean"),
        ([entry("oom", 5, verdict="leak", message=""), end(5, "oom")], "leak"),
        ([entry("oom", 5, verdict="step_too_big", message=""), end(5, "oom")], "clean"),
    ],
)
def test_verdicts(tmp_path, entries, verdict):
    write(tmp_path, *entries)
    assert read_run(tmp_path).verdict == verdict

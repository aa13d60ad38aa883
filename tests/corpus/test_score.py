"""The corpus's scorer, on cases of its own."""

import json

import baseline
import pytest
from marks import fault_happened, judge_leaky, summarise
from runs import ROOT, python
from score import CASES, find_cases

CASE = """\
import os
import torch

def run(hooks, leaky):
    print("source on disk:", os.path.exists(__file__))
    layer, handles = torch.nn.Linear(4, 4), []
    for _ in range(100):
        if leaky:
            handles.append(layer(torch.ones(32768, 4)).relu())
        hooks.step()
"""
LINE = "handles.append(layer(torch.ones(32768, 4)).relu())"
TRUTH = {"leaks": True, "cause": "autograd_graph", "also_acceptable": [], "holder": ["handles"], "lines": [LINE]}


def add_case(folder, name):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{name}.py").write_text(CASE)
    (folder / f"{name}.json").write_text(json.dumps(TRUTH))


def row(*statuses, **marks):
    finding = {"cause": "autograd_graph", "holder": "handles[*]", "advice": "Use detach().", "source": [LINE]}
    findings = [{**finding, "status": status} for status in statuses]
    return {"finished": True, "findings": findings, "steps": 10, "told_at": {}, "leak_at": {}, "marks": marks}


def test_cases_are_found_at_any_depth_and_each_has_its_own_name(tmp_path):
    add_case(tmp_path / "cases", "a")
    add_case(tmp_path / "cases/handles", "b")
    (tmp_path / "score.py").touch()
    assert set(find_cases([tmp_path, tmp_path / "cases"])) == {"a", "b"}
    add_case(tmp_path / "more", "a")
    with pytest.raises(SystemExit, match="rename one of them"):
        find_cases([tmp_path])


def test_the_baseline_has_every_case():
    assert {name.partition(":")[0] for name in baseline.load(baseline.STORED)} == set(find_cases([CASES]))


def test_a_heap_that_did_not_fragment_has_no_fault():
    truth = {"cause": "allocator_growth", "bytes_per_period": 1000}
    assert fault_happened(truth, {"steps": 100, "peak_rise": 90_000})
    assert not fault_happened(truth, {"steps": 100, "peak_rise": 4000})
    assert fault_happened({**truth, "cause": "handles"}, {"steps": 100, "peak_rise": 0})


def test_a_truth_may_ask_for_a_note_and_for_words_in_the_fix():
    assert not judge_leaky(TRUTH, row("growing"))["caught"]
    marks = judge_leaky({**TRUTH, "status": "growing", "fix_has": ["detach"]}, row("growing"))
    assert marks["caught"] and marks["fix"] and "live" not in marks
    assert not judge_leaky({**TRUTH, "fix_has": ["reset"]}, row("leak"))["fix"]


def test_one_wrong_line_fails_a_strict_score():
    rows = [{"finished": True, "marks": {"line": index > 0, "early": False}} for index in range(10)]
    assert summarise(rows, ["line"]) == ("early 0/10!, line 9/10, failed runs 0", False)
    assert summarise(rows, ["line"], strict=True) == ("early 0/10!, line 9/10!, failed runs 0", True)
    assert not summarise(rows[1:], ["line"], strict=True)[1]


def test_a_lost_mark_is_worse_and_any_other_finding_is_a_change(tmp_path):
    file = tmp_path / "baseline.json"
    baseline.save(file, {"same": row("leak", line=False), "milder": row("leak", caught=True)})
    baseline.save(file, {"better": row(caught=False)})
    runs = {"same": row("leak", line=False), "milder": row("growing", caught=False), "better": row("leak", caught=True)}
    assert list(baseline.worse(baseline.load(file), runs)) == ["milder: now misses caught"]
    assert [line.partition(":")[0] for line in baseline.changes(baseline.load(file), runs)] == ["milder", "better"]


def test_a_disguised_run_has_no_source_and_is_judged_in_the_cases_names(tmp_path):
    add_case(tmp_path / "one", "a")
    add_case(tmp_path / "two", "b")
    baseline.save(tmp_path / "plain.json", {"b:leaky": row("leak", live=False, early=False), "b:fixed": row("leak")})
    options = ("--cases", "one", "two", "--disguise", "--compare", "plain.json", "--json", "runs.json", "--jobs", 1)
    code, output = python(ROOT / "tests/corpus/score.py", "b", *options, cwd=tmp_path)
    leaky = json.loads((tmp_path / "runs.json").read_text())["b:leaky"]
    assert "source on disk: False" in leaky["output"] and "handles" not in leaky["output"], output
    assert leaky["marks"]["holder"] and leaky["marks"]["line"], output
    assert code == 0 and "b:fixed: status was ['leak'], is []" in output, output

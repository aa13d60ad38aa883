"""The corpus's scorer, on cases of its own."""

import json

from marks import differences, judge_leaky, summarise
from runs import ROOT, python
from score import find_cases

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


def row(*statuses, finished=True):
    finding = {"cause": "autograd_graph", "holder": "handles[*]", "advice": "Use detach().", "source": [LINE]}
    findings = [{**finding, "status": status} for status in statuses]
    return {"finished": finished, "findings": findings, "steps": 10, "told_at": {}, "leak_at": {}}


def test_cases_are_found_at_any_depth_and_a_name_may_recur(tmp_path):
    for folder, name in (("cases", "a"), ("cases", "b"), ("blind/round1", "a")):
        add_case(tmp_path / folder, name)
    (tmp_path / "score.py").touch()
    assert set(find_cases([tmp_path])) == {"cases/a", "b", "round1/a"}
    assert set(find_cases([tmp_path / "cases", tmp_path / "cases"])) == {"a", "b"}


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


def test_another_status_or_a_missing_result_is_a_difference():
    failed = row(finished=False)
    earlier = {"same": row("leak", "growing"), "milder": row("leak"), "failed": failed, "left out": row()}
    rows = {"same": row("growing", "leak"), "milder": row("growing"), "failed": failed, "new": row()}
    assert [line.partition(":")[0] for line in differences(earlier, rows)] == ["milder", "failed", "new"]


def test_a_disguised_run_has_no_source_and_is_judged_in_the_cases_names(tmp_path):
    add_case(tmp_path / "one", "a")
    add_case(tmp_path / "two", "b")
    (tmp_path / "plain.json").write_text(json.dumps({"b:leaky": row("leak"), "b:fixed": row("leak")}))
    options = ("--cases", "one", "two", "--disguise", "--compare", "plain.json", "--json", "runs.json", "--jobs", 1)
    code, output = python(ROOT / "benchmarks/corpus/score.py", "b", *options, cwd=tmp_path)
    leaky = json.loads((tmp_path / "runs.json").read_text())["b:leaky"]
    assert "source on disk: False" in leaky["output"] and "handles" not in leaky["output"], output
    assert leaky["marks"]["holder"] and leaky["marks"]["line"], output
    assert code == 1 and "b:fixed: leak (autograd_graph) before, no finding now\n1 of 2 verdicts" in output

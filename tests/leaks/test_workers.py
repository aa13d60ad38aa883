"""A worker that grows, through the benchmark's scorer. CI scores the other causes with the corpus itself."""

import json

import pytest
from runs import ROOT, python

from leakcb.probes.malloc import read_heap

pytestmark = pytest.mark.slow

CASE = "box_annotation_regressor"


@pytest.mark.skipif(not read_heap(), reason="needs Linux with glibc 2.33")
def test_a_data_set_with_too_many_objects_for_a_search_of_the_heap(tmp_path):
    options = ("--steady", "--jobs", 1, "--json", "runs.json")
    _, output = python(ROOT / "tests/corpus/score.py", CASE, *options, cwd=tmp_path)
    runs = json.loads((tmp_path / "runs.json").read_text())
    leaky, fixed = runs[f"{CASE}:leaky"], runs[f"{CASE}:fixed"]
    assert [(each["status"], each["cause"]) for each in leaky["findings"]] == [("leak", "worker_growth")], output
    assert leaky["marks"].get("holder", True), output
    assert fixed["finished"] and fixed["findings"] == [], output

"""One name means one thing in the package, and the public names are not hidden by its folders."""

import ast
import importlib
from collections import defaultdict

from runs import ROOT

import leakcb


def test_no_class_name_is_defined_twice():
    files = defaultdict(list)
    for file in (ROOT / "leakcb").rglob("*.py"):
        for node in ast.parse(file.read_text("utf-8")).body:
            if isinstance(node, ast.ClassDef):
                files[node.name].append(str(file.relative_to(ROOT)))
    assert {name: each for name, each in files.items() if len(each) > 1} == {}


def test_peak_is_the_function_once_its_package_is_imported(monkeypatch):
    monkeypatch.delitem(vars(leakcb), "peak", raising=False)
    # This is what Python does when it first imports a subpackage.
    leakcb.peak = importlib.import_module("leakcb.peak")
    assert callable(leakcb.peak)

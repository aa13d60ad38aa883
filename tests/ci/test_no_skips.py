"""CI's option that makes a failure of every test that did not run."""

import pytest
from runs import ROOT, python


@pytest.mark.parametrize(
    "text",
    [
        "@pytest.mark.skipif(True, reason='absent')\ndef test(): ...",
        "@pytest.mark.xfail(reason='absent')\ndef test(): assert False",
        "pytest.importorskip('absent')",
    ],
)
def test_a_test_that_did_not_run_fails(text, tmp_path):
    (tmp_path / "test_one.py").write_text(f"import pytest\n{text}\n")
    settings = {"PYTHONPATH": str(ROOT / "tests"), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    code, output = python("-m", "pytest", "-p", "no_skips", "--no-skips", cwd=tmp_path, **settings)
    assert code in (pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.INTERRUPTED), output
    assert "This test did not run" in output and "absent" in output

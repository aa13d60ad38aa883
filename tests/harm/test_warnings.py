"""leakcb shows none of the user's warnings a second time."""

import ast
import warnings

from runs import script

from leakcb.code import source
from leakcb.launcher.inside import script as names_in_script

WARNS_WHEN_PARSED = 'pattern = "\\d"\nnumber = 1if pattern else 2\n'


def test_parsing_shows_no_warning_and_leaves_the_filters():
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("always")
        filters = list(warnings.filters)
        assert len(source.parse(WARNS_WHEN_PARSED).body) == 2
        assert (shown, warnings.filters) == ([], filters)
        ast.parse(WARNS_WHEN_PARSED)
        assert shown


def test_parsing_works_where_warnings_are_errors():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert len(source.parse(WARNS_WHEN_PARSED).body) == 2


def test_text_that_does_not_parse_is_an_empty_module():
    assert source.parse("def (").body == source.parse("\0").body == []


def test_a_scripts_names_are_found_outside_strings_and_comments(tmp_path):
    text = '''"""It's no optimizer."""\nfound = names()\nlambda: loss.backward("Trainer", x1)  # grad\n'''
    namespace = {"names": names_in_script.names}
    exec(compile(text, str(tmp_path / "train.py"), "exec"), namespace)
    assert namespace["found"] >= {"loss", "backward", "x1"}
    assert namespace["found"].isdisjoint({"optimizer", "Trainer", "grad"})


def test_compiling_a_whole_cell_shows_no_warning(tmp_path):
    file = tmp_path / "cell.py"
    file.write_text(WARNS_WHEN_PARSED + "number is 1\n")
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("always")
        assert "number" in source.whole_cell(str(file)).co_names
    assert shown == []


def test_a_warning_of_every_step_is_shown_once_in_a_leaking_run(tmp_path):
    output = script(
        "import warnings, torch, leakcb\n"
        "kept, number = [], 1if torch else 2\n"
        "with leakcb.LeakMonitor() as monitor:\n"
        "    for _ in range(6):\n"
        "        for _ in monitor.watch(range(40)):\n"
        "            kept.append(torch.ones(16384))\n"
        "            warnings.warn('of every step')\n"
        "assert monitor.findings\n",
        tmp_path,
    )
    assert output.count("UserWarning: of every step") == 1
    assert output.count("invalid decimal literal") <= 1

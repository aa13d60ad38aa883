"""The example notebook, and a few cells more, in a real kernel."""

import os

import nbformat
import pytest
from nbclient import NotebookClient
from runs import ROOT

from leakcb.support.internal_errors import LOG_VARIABLE

pytestmark = pytest.mark.slow

MORE = {
    "hooks": "from torch.optim import optimizer as module\nlen(module._global_optimizer_post_hooks)",
    "own error": """import weakref
def fail():
    global reference
    big = torch.nn.Linear(1000, 1000)
    reference = weakref.ref(big)
    raise ValueError
try:
    fail()
except ValueError as error:
    mine = error
    raise""",
    "own underscore": "_ = torch.ones(3)",
    "free again": "%leakcb free",
    "kept": "reference() is not None, len(_), table.shape[0]",
    "dropped": "del mine\n%leakcb free\nreference() is None",
    "bad word": "%leakcb fee",
    "bad policy": "%%leakcb nonsense\nprint('ran')",
    "failing cell": "%%leakcb\nx = 1\nx / 0",
}


@pytest.fixture(scope="module")
def said(tmp_path_factory):
    """What each cell has printed: the example's by their numbers, and the others by their names."""
    folder = tmp_path_factory.mktemp("notebook")
    notebook = nbformat.read(ROOT / "examples" / "notebook.ipynb", as_version=4)
    notebook.cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    names = [*range(1, len(notebook.cells) + 1), *MORE]
    notebook.cells += [
        nbformat.v4.new_code_cell(text, metadata={"tags": ["raises-exception"]}) for text in MORE.values()
    ]
    environment = {**os.environ, "IPYTHONDIR": str(folder / "ipython"), LOG_VARIABLE: str(folder / "failures")}
    NotebookClient(notebook, startup_timeout=240, resources={"metadata": {"path": folder}}).execute(env=environment)
    assert not (folder / "failures").exists(), (folder / "failures").read_text()

    def text(output):
        return output.get("text") or output.get("data", {}).get("text/plain") or output.get("ename", "")

    return {name: "\n".join(map(text, cell.outputs)) for name, cell in zip(names, notebook.cells, strict=True)}


def test_a_dead_cell_names_what_its_traceback_keeps(said):
    assert "Held by  model in train()   64.0 MiB on the host" in said[2]
    assert "%leakcb free" in said[2]
    assert "model in train()" in said[4] and "32.0 MiB" in said[4]


def test_free_says_what_came_back_and_what_holds_the_rest(said):
    freed, _, rest = said[5].partition("still hold")
    assert "MiB came back on the host" in freed and "model in train()" in freed and "_   32.0 MiB" in freed
    assert "table" in rest and "train()" not in rest and "32.0 MiB" not in rest and "no variable" not in rest


def test_free_deletes_no_variable_of_the_users(said):
    assert said["kept"] == "(True, 3, 2048)"
    assert said["dropped"].endswith("True")


def test_a_watched_cell_is_located_by_its_number_and_leaves_no_hook(said):
    assert "memory leak" in said[6] and "Cell In[6], line 10   outputs.append(output)" in said[6]
    assert "outputs[*]" in said[6].partition("what this cell has changed")[2]
    assert said["hooks"] == "0"


def test_a_finding_displays_as_its_message(said):
    displayed = said[7].partition("curves and record in")[2]
    assert "memory leak" in displayed and "Cell In[7], line 4" in displayed and "Finding(" not in displayed


def test_mistakes_are_explained_and_errors_pass_through(said):
    assert "use %leakcb, %leakcb free" in said["bad word"]
    assert "nonsense" in said["bad policy"] and "ran" not in said["bad policy"].split()
    assert said["failing cell"] == "ZeroDivisionError"

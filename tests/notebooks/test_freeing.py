"""`%leakcb free` drops what holds memory, and nothing else."""

from runs import script

SHELL = """
import sys, weakref, numpy as np, torch
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output
from traitlets.config import Config
shell = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}))
space = shell.user_ns
def cell(text):
    number = shell.execution_count
    shell.run_cell(text, store_history=True)
    return number
def free():
    with capture_output(display=False) as captured:
        cell("%leakcb free")
    return next(line for line in captured.stdout.splitlines() if "Dropped" in line)
cell("%load_ext leakcb")
cell("import torch, numpy as np\\nmodel = torch.nn.Linear(1024, 1024)")
"""


def test_only_outputs_that_alone_keep_memory_are_dropped_and_each_is_named(tmp_path):
    job = """
small = [cell(text) for text in ("{'accuracy': 0.93}", "torch.ones(3)", "'text'", "model", "model.weight[0]")]
small.append(cell("loss = model(torch.ones(512, 1024)).square().mean()\\nloss.backward()\\n[loss, (loss := None)]"))
large = [cell("torch.ones(1 << 20)"), cell("{'same': _}"), cell("torch.ones(1 << 20)[:1]"), cell("np.ones(1 << 20)")]
if hasattr(torch._C._autograd.SavedTensor, "data"):  # Without it, as on torch 2.4, a graph cannot be sized.
    large.append(cell("model(torch.ones(512, 1024)).square().mean()"))
large.append(cell("bytearray(1 << 22), 1"))
large.append(cell("[float(n) for n in range(100_000)]"))
small.append(cell("42"))
storage = weakref.ref(space["Out"][large[0]].untyped_storage())
cell("1 / 0")
said = free()
assert list(space["Out"]) == small, (list(space["Out"]), small)
assert all(f"_{number}" in space for number in small) and not any(f"_{number}" in space for number in large)
assert (space["_"], space["__"], storage()) == (42, "", None)
assert sorted(int(part.partition("]")[0]) for part in said.split("Out[")[1:]) == large, said
assert "traceback" not in said and sys.last_value.__class__ is ZeroDivisionError
assert "nothing" in free()
cell("43")
assert (space["_"], space["__"]) == (43, 42)

cell("torch.nn.functional.mse_loss(torch.ones(1 << 20), None)")
assert "the last traceback (4.0 MiB)" in free() and not hasattr(sys, "last_value")
print("all hold")
"""
    assert "all hold" in script(SHELL + job, tmp_path)

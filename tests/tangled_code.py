"""Programs that are costly to read. In each, `Runner().step()` adds to `seen`, and nothing takes from it."""

START = """import torch
class Runner:
    def __init__(self):
        self.seen, self.n = [], 0
    def keep(self, event=0):
        self.seen.append(torch.ones(16_384))
"""


def _method(name, lines):
    return f"    def {name}(self, event=0):\n" + "".join(f"        {line}\n" for line in lines)


def events(calls=40):
    """Each level calls the one below from many places."""
    names = ["keep", "a", "b", "c", "d", "step"]
    branches = ([f"if event == {k}: self.{below}(event)" for k in range(calls)] for below in names)
    return START + "".join(map(_method, names[1:], branches))


def dead_ends(calls=40):
    """The same web leads to a clearing, but nothing calls its top."""
    web = events(calls).replace("def step", "def unused").replace("self.keep(", "self.forget(")
    return web + _method("forget", ["self.seen.clear()"]) + _method("step", ["self.keep()"])


def flags(count=10):
    """Each flag that guards the growth is computed from all the others."""
    others = " or ".join(f"self.flag{k}" for k in range(count))
    setting = [f"self.flag{k} = {others}" for k in range(count)]
    declared = "".join(f"    flag{k} = True\n" for k in range(count))
    return START + declared + _method("update", setting) + _method("step", [f"if {others}: self.keep()"])


def one_huge_function(tests=1500):
    return START + _method(
        "step", [*(f"if event == {k + 1}: return len(self.seen)" for k in range(tests)), "self.keep()"]
    )


def many_functions(count=4000):
    readers = (_method(f"read{k}", [f"if self.n > {k}: return sum(self.seen[:{k}])"]) for k in range(count))
    return START + "".join(readers) + _method("step", ["self.keep()"])


def load(program, folder):
    path, space = folder / "runner.py", {"__name__": "runner"}
    path.write_text(program())
    exec(compile(path.read_text(), path, "exec"), space)
    return space["Runner"]()


TOO_LARGE = (one_huge_function, many_functions)
ALL = (events, dead_ends, flags, *TOO_LARGE)

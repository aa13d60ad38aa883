"""Every printed path evaluates to the object that it stands for."""

import collections
import functools
import inspect
import types

from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from leakcb.heap import paths, tree
from leakcb.heap.roots import Name

LIBRARY = """
import collections

class Private:
    def __init__(self, x):
        self.__mangled = x

class Slots:
    __slots__ = ("__slot",)
    def __init__(self, x):
        self.__slot = x

class Getter:
    def __init__(self, x):
        self._table = x
    @property
    def table(self):
        return self._table

class Part(Getter):
    @property
    def table(self):
        return self._table.rows

class Wrapped(Getter):
    @property
    def table(self):
        return [self._table]

class Shadowed:
    def __init__(self, x):
        self.__dict__["table"] = x
    @property
    def table(self):
        return None

Pair = collections.namedtuple("Pair", "first second")

def closure(x):
    return lambda: x

def default(x):
    return lambda first=0, kept=x: None

def generator(x):
    yield x
"""
library = types.ModuleType("json.spelling")
exec(compile(LIBRARY, "/nowhere/site-packages/spelling.py", "exec"), vars(library))


def carrier(x):
    module = nn.Module()
    vars(module)["kept"] = x
    return module


def named(name, x, cls=nn.Module):
    module = cls()
    module.add_module(name, carrier(x))
    return module


def among_many_attributes(x):
    return types.SimpleNamespace(**{f"a{number}": number for number in range(600)}, kept=x)


WRAPPERS = [
    *(library.Private, library.Slots, library.Getter, library.Part, library.Wrapped, library.Shadowed),
    *(library.closure, library.default, library.generator, among_many_attributes),
    lambda x: library.Pair(0, x),
    lambda x: [0, x],
    lambda x: (0, x),
    lambda x: collections.deque([0, x]),
    lambda x: {"it's a.key": x},
    lambda x: {-3: x},
    lambda x: collections.defaultdict(list, loss=x),
    lambda x: collections.UserList([x]),
    lambda x: types.SimpleNamespace(**{"val-loss": x}),
    lambda x: types.SimpleNamespace(**{"class": x}),
    lambda x: functools.partial(print, x),
    lambda x: types.MethodType(print, [x]),
    lambda x: named("0", x),
    lambda x: named("down-1", x, nn.Sequential),
    lambda x: named("7", x, nn.ModuleDict),
    lambda x: nn.Sequential(nn.ReLU(), nn.ReLU(), carrier(x))[1:],
    lambda x: nn.ModuleList([nn.ReLU(), carrier(x)]),
    lambda x: nn.ModuleList([*[nn.ReLU()] * 130, carrier(x)]),
]


def path_to(goal, root):
    search = paths.PathSearch([id(goal)], effort=10_000, elements=1000)
    queue = paths.first_steps([(Name("root"), root)])
    for step in search.visit(queue):
        if step.obj is goal:
            return tree.expression(*paths.as_path(step.from_root()), with_data=True)[0]
        queue.extend(search.steps_from(step))
    raise AssertionError("no path was found")


def check(wrappers):
    goal = root = [1.5]
    for wrap in wrappers:
        root = wrap(root)
    text = path_to(goal, root)
    assert eval(text, {"root": root, "inspect": inspect}) is goal, text


def test_each_kind_of_reference():
    for wrap in WRAPPERS:
        check([wrap])


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(st.lists(st.sampled_from(WRAPPERS), min_size=2, max_size=4))
def test_any_chain_of_references(wrappers):
    check(wrappers)


def test_a_property_that_only_returns_the_attribute_is_preferred():
    goal = [1.5]
    assert path_to(goal, library.Getter(goal)) == "root.table"

"""Walks and searches are bounded by counts, and work on structures of any depth."""

import contextlib
import gc
import types
import weakref

import lightning
import pytest
import torch
from runs import QUIET, block
from torch import nn

from leakcb import census, why_alive
from leakcb.heap import tree
from leakcb.heap.inventory import Inventory, Root
from leakcb.heap.roots import Name, Roots, find_roots
from leakcb.heap.tree import Node
from leakcb.heap.walk import EFFORT, Walk, paused
from leakcb.leaks.runs.survivors import Survivors
from leakcb.support import user_code

DEPTH = 100_000
WRAPPERS = {
    "trie": lambda inner: {7: inner},
    "list": lambda inner: [inner],
    "wide list": lambda inner: [0, inner, 2, 3, 4, 5, 6, 7, 8],
    "object": lambda inner: types.SimpleNamespace(inner=inner),
}


def nested(wrap, innermost=None, depth=DEPTH):
    for _ in range(depth):
        innermost = wrap(innermost)
    return innermost


def visited(walk):
    """The namespaces of modules count as visited from the start."""
    return len(walk.visited) - len(user_code.loaded_modules()[0])


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_a_very_deep_structure_hides_nothing_beside_it(wrap):
    deep = nested(wrap)
    kept = [block() for _ in range(40)]
    with paused():
        walk = Walk(Roots([(Name("deep"), deep), (Name("kept"), kept)]), seconds=60)
        inventory = Inventory(60)
        inventory.add([Root("deep", deep), Root("kept", kept)])
    assert walk.cut_short and visited(walk) <= EFFORT
    assert tree.data_bytes(walk.top.total) == pytest.approx(40 * 64 * 1024)
    assert tree.all_bytes(walk.top.children[Name("deep")].total) < 1000 * DEPTH
    assert [held.holder for held in inventory.on("host")] == ["kept[*]"] * 40


def test_census_and_why_alive_go_below_the_recursion_limit():
    deep = nested(WRAPPERS["trie"], block(), depth=3000)
    (row,) = [row for row in census().rows if row.holder.startswith("deep[")]
    assert row.bytes == 64 * 1024
    model = nn.Linear(2, 2)
    deep = nested(WRAPPERS["list"], model, depth=3000)  # noqa: F841
    alive = weakref.ref(model)
    del model
    assert why_alive(alive)[0].startswith("deep[0][0]")


def test_a_very_long_path_is_found_and_named():
    model = nn.Linear(2, 2)
    with paused():
        search = Survivors({id(model)})
        search.deadline += 60
        search.follow_deliberate([(Name("deep"), nested(WRAPPERS["trie"], model))], lambda _: None)
        found = search.found[id(model)]
        assert len(found.path) == DEPTH + 1
        assert tree.render(found.path, found.nodes).startswith("deep[*][*]")


def test_a_very_deep_tree_is_merged_and_summed():
    top = node = Node()
    for _ in range(DEPTH):
        node = node.child(".inner")
        node.add(tree.TENSORS, 1)
    merged = Node()
    merged.absorb(top, 2)
    assert merged.sum_up() == {tree.TENSORS: 2 * DEPTH}


def test_a_walk_from_a_trainer_stays_out_of_the_frameworks_heap():
    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(2, 1)

        def training_step(self, batch):
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

        def on_train_batch_end(self, *_):
            with paused():
                walk = Walk(find_roots({"model": self, "trainer": self.trainer}), seconds=60)
            seen.append((visited(walk), walk.cut_short, walk.reached(self.layer.weight)))

    seen = []
    gc.unfreeze()
    try:
        assert len(gc.get_objects()) > 100_000
        trainer = lightning.Trainer(max_steps=1, logger=False, **QUIET)
        trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(4, 2)))
    finally:
        gc.freeze()
    ((count, cut_short, reached_weights),) = seen
    assert count < 2000 and reached_weights and not cut_short


def test_a_walk_that_is_interrupted_keeps_nothing(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    rows, begin = [[set() for _ in range(200)] for _ in range(200)], Walk._begin_sample
    # The error comes while the sample of the outer list is suspended.
    monkeypatch.setattr(
        Walk, "_begin_sample", lambda walk, *rest: (interrupt if walk._samplings else begin)(walk, *rest)
    )
    item = {1}
    alive = weakref.ref(item)
    with paused():
        with contextlib.suppress(KeyboardInterrupt):
            Walk(Roots([(Name("item"), item), (Name("rows"), rows)]))
            pytest.fail("the walk was not interrupted")
        del item
        assert alive() is None

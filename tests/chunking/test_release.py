import copy
import io
import pickle
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing import assert_close

from leakcb import release


def loaded():
    file = io.BytesIO()
    torch.save(torch.ones(6), file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def once_in_numpy():
    tensor = torch.ones(6)
    tensor.numpy()
    return tensor


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(6),
        lambda: torch.ones(6).view(2, 3)[0],  # the only way left to its base
        lambda: nn.Parameter(torch.ones(6)),
        lambda: torch.ones(6, requires_grad=True) * 2,
        lambda: nn.Linear(2, 3)(torch.ones(2, 1, 2)),
        torch.inference_mode()(lambda: torch.ones(6).view(2, 3)),
        loaded,
        once_in_numpy,
    ],
)
def test_frees_the_storage_although_other_names_remain(make):
    tensor = make()
    names, weak, storage = {"other": tensor}, weakref.ref(tensor), StorageWeakRef(tensor.untyped_storage())

    assert release(tensor) == 24

    assert storage.expired()
    assert repr(names["other"]) == repr(weak()) == "<released tensor>"
    assert release(tensor) == 0


@pytest.mark.parametrize(
    "use",
    [
        torch.sum,
        len,
        list,
        bool,
        copy.deepcopy,
        pickle.dumps,
        np.asarray,
        nn.Linear(6, 1),
        nn.Parameter,
        torch.tensor,
        torch.from_dlpack,
        lambda t: t.shape,
        lambda t: t[0],
        lambda t: t == 1,
        lambda t: t.data_ptr(),
        lambda t: t.add_(1),
        lambda t: torch.ones(1) + t,
        lambda t: torch.ones(1)[t],
        lambda t: torch.cat([torch.ones(1), t]),
        lambda t: torch.add(torch.ones(1), 1, out=t),
        lambda t: torch.as_tensor(t).sum(),
        lambda t: torch.ops.aten.sum(t),
        lambda t: torch.jit.CompilationUnit("def f(x):\n return x.sum()\n").f(t),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_later_use_fails_loudly(use):
    tensor = torch.ones(6)
    release(tensor)
    with pytest.raises(RuntimeError, match=r"freed by leakcb\.release|failed in the TorchScript interpreter"):
        use(tensor)


def test_a_released_tensor_cannot_become_the_data_of_another():
    tensor = torch.ones(6)
    release(tensor)
    with pytest.raises(RuntimeError, match="incompatible tensor type"):
        torch.ones(6).data = tensor


def test_refuses_a_gradient_and_a_tensor_that_retains_one():
    weight = torch.ones(6, requires_grad=True)
    hidden = weight * 2
    hidden.retain_grad()
    hidden.sum().backward()
    for tensor in (weight.grad, hidden):
        with pytest.raises(RuntimeError, match="cannot release"):
            release(tensor)
        assert tensor.sum() == 12


@pytest.mark.parametrize(
    "share",
    [
        lambda t: t[1:],
        lambda t: t.detach(),
        lambda t: t.numpy(),
        lambda t: t.untyped_storage(),
        lambda t: t.__dlpack__(),
        lambda t: t * torch.ones(6, requires_grad=True),
    ],
    ids=["view", "detached", "numpy", "storage", "dlpack", "graph"],
)
@pytest.mark.parametrize("make", [lambda: torch.ones(6), lambda: torch.ones(2, 3).view(6)], ids=["plain", "a view"])
def test_refuses_and_changes_nothing_while_the_storage_is_shared(make, share):
    tensor = make()
    sharer = share(tensor)
    with pytest.raises(RuntimeError, match="still needed by"):
        release(tensor)
    assert type(tensor) is torch.Tensor and tensor.sum() == 6

    del sharer
    assert release(tensor) == 24


def test_refuses_a_view_whose_base_has_a_name_or_is_saved():
    base = torch.ones(6)
    view = base[:2]
    with pytest.raises(RuntimeError, match="still needed by"):
        release(view)
    loss = (base * torch.ones(6, requires_grad=True)).sum()
    del base
    with pytest.raises(RuntimeError, match="still needed by"):
        release(view)
    loss.backward()
    assert release(view) == 24


def test_a_saved_output_can_go_after_backward_and_an_unsaved_one_before():
    x = torch.zeros(6, requires_grad=True)
    unsaved = x * 2
    saved = unsaved.exp()
    loss = saved.sum()
    assert release(unsaved) == 24
    with pytest.raises(RuntimeError, match="still needed by"):
        release(saved)
    loss.backward()
    assert release(saved) == 24
    assert_close(x.grad, torch.full((6,), 2.0))


def test_a_view_that_is_garbage_does_not_stand_in_the_way():
    tensor = torch.ones(6)
    cycle = [tensor[1:]]
    cycle.append(cycle)
    del cycle
    assert release(tensor) == 24


def test_the_error_names_the_holder():
    model, tensor = nn.Module(), torch.ones(6)
    model.first_rows = tensor[:2]
    with pytest.raises(RuntimeError, match="first_rows"):
        release(tensor)


@pytest.mark.parametrize("make", [lambda: torch.from_numpy(np.ones(6)), lambda: torch.ones(6).share_memory_()])
def test_refuses_memory_that_torch_cannot_free(make):
    tensor = make()
    with pytest.raises(RuntimeError, match="belongs to a NumPy array, a mapped file or shared memory"):
        release(tensor)
    assert tensor.sum() == 6


@pytest.mark.parametrize("value", [[1], nn.Linear(1, 1), torch.eye(2).to_sparse()])
def test_refuses_what_is_not_a_dense_tensor(value):
    with pytest.raises(TypeError, match="release takes a"):
        release(value)


def trained():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
    model.tables = {"positions": [torch.ones(3)]}
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(4, 3)).sum().backward()
    optimizer.step()
    return model, optimizer


@pytest.mark.parametrize(
    ("pick", "owner"),
    [
        (lambda model, _: model[0].weight.to("cpu").float(), "the (weight of a Linear|param_groups|state)"),
        (lambda model, _: model[1].running_mean.contiguous(), "the running_mean of a BatchNorm1d"),
        (lambda model, _: model.tables["positions"][0], "in the tables of a Sequential"),
        (lambda model, optimizer: optimizer.state[model[0].bias]["exp_avg"], "in the state of a Adam"),
    ],
)
def test_refuses_what_a_module_or_an_optimizer_still_owns(pick, owner):
    model, optimizer = trained()
    tensor = pick(model, optimizer)
    with pytest.raises(RuntimeError, match=owner):
        release(tensor)
    model(torch.randn(4, 3)).sum().backward()
    optimizer.step()
    del model, optimizer
    assert release(tensor) > 0

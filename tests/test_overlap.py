"""What `overlap=True` defers, and what happens when its promise is broken."""

import copy
import os
import signal
import threading

import pytest
import torch
from torch import nn

from ckptd_client import Client, SaveError, checkpoints, fence, read
from support.gpus import AddOne, count, counting_state, hold_background, simulated, values_in
from support.states import assert_same, frozen
from support.worlds import run_script


class Unhooked(AddOne):
    """Skips Optimizer.__init__, as wrappers do, so that no hook sees its step."""

    def __init__(self, parameters):
        vars(self).update(vars(AddOne(parameters)))

    def step(self):
        for parameter in self.state:
            parameter.data.add_(1)


def test_only_what_an_optimizer_in_the_state_trains_is_deferred(root, monkeypatch):
    student, absent, wrapped = (nn.Linear(8, 8) for _ in range(3))
    teacher, listed = (copy.deepcopy(student).requires_grad_(False) for _ in range(2))
    embedding = nn.Embedding(4, 8, max_norm=0.1)
    state = {
        "student": student,
        "teacher": teacher,
        "listed": listed,
        "absent": absent,
        "embedding": embedding,
        "wrapped": wrapped,
        "unhooked": Unhooked(wrapped.parameters()),
        "optimizer": AddOne(nn.ModuleList([student, listed, embedding]).parameters()),
    }
    may_go = hold_background(monkeypatch)
    with Client(root, overlap=True) as client:
        (_left_out := AddOne(absent.parameters())).step()
        names = ("student", "teacher", "listed", "absent", "embedding", "wrapped")
        expected = frozen({name: state[name] for name in names})
        save = client.save_async(1, state)
        assert not save.staged.done()
        for module in (teacher, listed, absent):
            module.weight.data.add_(1)
        embedding(torch.arange(4))
        state["unhooked"].step()
        may_go.set()
    assert_same(read(root, items=names), expected)


def offload(model):
    for parameter in model.parameters():
        parameter.untyped_storage().resize_(0)


def swap(model):
    model[1].data = torch.ones_like(model[1])


CHANGES = {
    "in place": (lambda model: model[1].detach().add_(1), "model.1 was changed"),
    "through data": (lambda model: [p.data.add_(1) for p in model], r"model.\d was changed"),
    "swapped": (swap, "model.1 was swapped or freed"),
    "cast": (lambda model: model.bfloat16(), "was swapped or freed"),
    "offloaded": (offload, "was swapped or freed"),
}


def check_a_broken_promise(root, monkeypatch, device, change):
    make_change, message = CHANGES[change]
    may_go, state = hold_background(monkeypatch), counting_state(device, steps=1)
    with Client(root, overlap=True, max_device_bytes=0) as client:
        save = client.save_async(1, state)
        make_change(state["model"])
        may_go.set()
        with pytest.raises(SaveError, match=rf"{message} .* call ckptd_client.fence\(\)"):
            save.result()
        assert checkpoints(root) == []

        state = counting_state(device, steps=2)
        save = client.save_async(2, state)
        client.fence()
        make_change(state["model"])
    assert values_in(read(save.result())) == {2}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_before_the_fence_fails_the_save(root, monkeypatch, change):
    check_a_broken_promise(root, monkeypatch, "cpu", change)


@pytest.mark.parametrize("change", CHANGES)
@simulated
def test_a_change_before_the_fence_fails_the_save_on_a_gpu(sim, root, change):
    check_a_broken_promise(root, pytest.MonkeyPatch(), "cuda", change)


@simulated
def test_what_fits_in_scratch_is_safe_from_any_change(sim, root):
    state = counting_state(steps=1)
    with Client(root, overlap=True, max_device_bytes=1 << 30) as client:
        client.save_async(1, state)
        for parameter in state["model"]:
            parameter.data.add_(1)
        count(state)
    assert values_in(read(root)) == {1}


@pytest.mark.parametrize("size", [4_000_000, 30_000])
@pytest.mark.parametrize("change", ["model.bfloat16()", "offload(model)"])
def test_memory_that_goes_during_the_copy_neither_crashes_nor_commits(root, change, size):
    script = f"""
        import time
        def offload(model):
            for parameter in model:
                parameter.untyped_storage().resize_(0)

        with Client(sys.argv[1], overlap=True, keep_last=1) as client:
            for step in range(12):
                count = 12_000_000 // {size}
                model = torch.nn.ParameterList(torch.full(({size},), 1.0) for _ in range(count))
                optimizer = torch.optim.SGD(model.parameters())
                save = client.save_async(step, {{"model": model, "optimizer": optimizer}})
                time.sleep(0.002 * step)
                {change}
                if error := save.exception():
                    assert "swapped or freed" in str(error), error
                else:
                    assert all(t.eq(1).all() for t in read(save.result())["model"].values())
    """
    result = run_script(script, root)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("by_keyword", [False, True])
def test_the_copy_goes_on_behind_a_closure_and_ends_before_the_update(
    root, monkeypatch, by_keyword
):
    may_go, model = hold_background(monkeypatch), nn.ParameterList([torch.ones(9)])
    optimizer, was_staged = torch.optim.SGD(model.parameters(), lr=1), []

    def closure():
        model[0].sum().backward()
        was_staged.append(save.staged.done())
        threading.Timer(0.1, may_go.set).start()

    with Client(root, overlap=True) as client:
        save = client.save_async(1, {"model": model, "optimizer": optimizer})
        optimizer.step(closure=closure) if by_keyword else optimizer.step(closure)
    assert was_staged == [False]
    assert model[0].eq(0).all()
    assert read(root)["model"]["0"].eq(1).all()


def test_a_child_that_is_forked_during_a_deferred_copy_does_not_wait_for_it(root, monkeypatch):
    may_go = hold_background(monkeypatch)
    with Client(root, overlap=True) as client:
        client.save_async(1, counting_state("cpu"))
        if (pid := os.fork()) == 0:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(10)
            fence()
            os._exit(0)
        status = os.waitpid(pid, 0)[1]
        may_go.set()
    assert status == 0

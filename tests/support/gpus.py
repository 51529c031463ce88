"""Running a test on the simulated CUDA, and training states for any GPU."""

import functools
import importlib
import inspect
import logging
import logging.handlers
import threading

import torch
from torch import nn

from ckptd_client.staging.snapshot import Snapshot
from support import simulated_cuda
from support.worlds import run_ranks

MB, GB = 1 << 20, 1 << 30


def simulated(test):
    """Run a test in a child process, since the simulation cannot be removed. It gets `sim`."""

    @functools.wraps(test)
    def in_child(**arguments):
        run_ranks(1, _run, test.__module__, test.__name__, arguments)

    _, *fixtures = inspect.signature(test).parameters.values()
    in_child.__signature__ = inspect.Signature(fixtures)
    return in_child


def _run(rank, module, name, arguments):
    sim = simulated_cuda.install(total_bytes=80 * GB)
    getattr(importlib.import_module(module), name).__wrapped__(sim, **arguments)
    torch.cuda.synchronize()
    assert sim.faults == []


def record_warnings():
    """Return a function that gives what ckptd has logged since. For where there is no caplog."""
    handler = logging.handlers.BufferingHandler(1000)
    logging.getLogger("ckptd").addHandler(handler)
    return lambda: [record.getMessage() for record in handler.buffer]


def hold_background(monkeypatch):
    """Keep deferred copies from starting until the event that this returns is set."""
    finish, may_go = Snapshot.finish, threading.Event()
    monkeypatch.setattr(Snapshot, "finish", lambda self: (may_go.wait(30), finish(self)))
    return may_go


class AddOne(torch.optim.Optimizer):
    """Each step adds one to every weight and moment, so a value tells which step it is from."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter] = {"moment": torch.zeros_like(parameter)}

    @torch.no_grad()
    def step(self):
        for parameter, state in self.state.items():
            parameter.add_(1)
            state["moment"].add_(1)


def counting_state(device="cuda", sizes=(300_000, 70_000, 300, 5), steps=0):
    model = nn.ParameterList([torch.zeros(size, device=device) for size in sizes])
    model.register_buffer("statistic", torch.zeros(1000, device=device))
    state = {"model": model, "optimizer": AddOne(model.parameters())}
    for _ in range(steps):
        count(state)
    return state


def count(state):
    state["model"].statistic.add_(1)
    state["optimizer"].step()


def values_in(saved):
    """The distinct values in what `read` gives for a counting state."""
    moments = [each["moment"] for each in saved["optimizer"]["state"].values()]
    return {v for tensor in (*saved["model"].values(), *moments) for v in tensor.unique().tolist()}


def scratch_taken(client, state, step=0):
    """Save, and return the device memory that the save held when its call returned."""
    torch.cuda._sleep(200_000_000)  # Or the drain may give some back before it is counted.
    before = torch.cuda.memory_allocated()
    save = client.save_async(step, state)
    taken = torch.cuda.memory_allocated() - before
    save.result()
    return taken

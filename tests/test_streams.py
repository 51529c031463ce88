"""The order of copies, waits and fences, against a device that runs everything late."""

import pytest
import torch
from torch import nn

from ckptd_client import Client, CorruptError, read
from ckptd_client.staging import cuda, snapshot, steps
from ckptd_client.staging.scratch import Headroom
from support.late_device import LateDevice

MB = 1 << 20
ROUTES = {
    "all captured": {"max_device_bytes": 100 * MB},
    "partly captured": {"max_device_bytes": 2 * MB},
    "straight": {"max_device_bytes": 0},
    "captured, small host": {"max_device_bytes": 100 * MB, "max_host_bytes": MB},
    "straight, small host": {"max_device_bytes": 0, "max_host_bytes": MB},
}


class LateOptimizer(torch.optim.Optimizer):
    """Adds one to every weight and moment, when the device gets round to it."""

    def __init__(self, parameters, device):
        super().__init__(parameters, {})
        self.device = device
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter] = {"moment": torch.zeros_like(parameter)}

    def step(self):
        for parameter, state in self.state.items():
            for tensor in (parameter.data, state["moment"]):
                self.device.launch(lambda tensor=tensor: tensor.add_(1))


@pytest.fixture
def install(monkeypatch):
    def install(device):
        monkeypatch.setattr(cuda, "gpu_for", lambda _: device)
        monkeypatch.setattr(snapshot, "CHUNK_BYTES", 256 << 10)
        return device

    return install


def late_state(device):
    model = nn.ParameterList([torch.zeros(n) for n in (300_000, 70_000, 300, 5)])
    model.register_buffer("statistic", torch.zeros(1000))
    return {"model": model, "optimizer": LateOptimizer(model.parameters(), device)}


def torn_saves(root, device, **options):
    """Save after each of three steps. Return the steps whose checkpoint holds anything else."""
    state = late_state(device)
    with Client(root, **options) as client:
        saves = []
        for step in range(1, 5):
            device.launch(lambda: state["model"].statistic.add_(1))
            state["optimizer"].step()
            if step < 4:
                saves.append(client.save_async(step, state))
        device.synchronize()
        client.wait()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cuda, "gpu_for", lambda _: None)
        saved = {save.step: read(save.result()) for save in saves}
    return [
        step
        for step, found in saved.items()
        if not all(
            (tensor == step).all()
            for tensor in (
                *found["model"].values(),
                *(each["moment"] for each in found["optimizer"]["state"].values()),
            )
        )
    ]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("route", ROUTES)
def test_each_checkpoint_holds_its_own_step(root, install, route, overlap, seed):
    device = install(LateDevice(seed))
    assert torn_saves(root, device, overlap=overlap, **ROUTES[route]) == []
    assert device.most_scratch_bytes <= ROUTES[route]["max_device_bytes"]
    assert (device.most_scratch_bytes > 0) == ("captured" in route)
    assert device.scratch_bytes == 0
    assert device.most_queued_bytes <= snapshot.CHUNK_BYTES


@pytest.mark.parametrize(
    ("owner", "wait", "route", "overlap"),
    [
        (LateDevice, "follow_compute", "all captured", False),
        (LateDevice, "follow_compute", "straight", False),
        (LateDevice, "hold_compute", "all captured", False),
        (LateDevice, "hold_compute", "straight", False),
        (LateDevice, "wait", "straight", False),
        (snapshot.Snapshot, "fence", "all captured", True),
        (snapshot.Snapshot, "fence", "straight", True),
    ],
)
def test_the_device_exposes_a_missing_wait(root, install, monkeypatch, owner, wait, route, overlap):
    monkeypatch.setattr(owner, wait, lambda *_: None)
    # Late copies may outlive the Client here, so its memory must stay mapped.
    monkeypatch.setattr("ckptd_client.staging.pool.Pool.close", lambda _: None)

    def run_each_order():
        for seed in range(3):
            device = install(LateDevice(seed))
            assert torn_saves(root / str(seed), device, overlap=overlap, **ROUTES[route]) == []

    # A copy that lands between the daemon's hash and its write shows as corruption.
    with pytest.raises((AssertionError, CorruptError), match=r"== \[\]|checksum"):
        run_each_order()


def test_saves_are_right_when_memory_cannot_be_pinned(root, install):
    device = install(LateDevice(can_pin=False))
    assert torn_saves(root, device, max_device_bytes=2 * MB) == []


def test_scratch_that_cannot_be_had_is_done_without(root, install):
    device = install(LateDevice(capacity=2 * MB))
    assert torn_saves(root, device, max_device_bytes=100 * MB) == []
    assert 0 < device.most_scratch_bytes <= 2 * MB


def test_each_buffer_is_pinned_once_and_unpinned_at_close(root, install):
    device = install(LateDevice())
    state = late_state(device)
    with Client(root, max_device_bytes=100 * MB) as client:
        client.prepare(state)
        pins = device.pins
        for step in range(5):
            client.save_async(step, state).result()
        assert device.pins == pins == len(device.pinned) > 0
    assert device.pinned == set()


def test_no_scratch_is_taken_until_training_has_shown_its_peak(root, install, monkeypatch):
    device = install(LateDevice())
    monkeypatch.setattr(steps, "_steps", type(steps._steps)())
    steps.watch_steps()
    state = late_state(device)
    with Client(root) as client:
        client.save_async(0, state).result()
        assert device.most_scratch_bytes == 0
        for _ in range(3):
            state["optimizer"].step()
        client.save_async(3, state).result()
        assert device.most_scratch_bytes > 2 * MB


def test_headroom_follows_training_but_not_its_own_scratch(monkeypatch):
    monkeypatch.setattr(steps, "is_warm", lambda: True)
    gb = 1 << 30
    device = LateDevice(capacity=80 * gb)
    device.training_bytes, device.peak_bytes = 20 * gb, 50 * gb
    headroom = Headroom(device)
    assert headroom.measure() == 22 * gb
    device.peak_bytes = 70 * gb
    headroom.discount(20 * gb)
    assert headroom.measure() == 22 * gb
    device.training_bytes = 25 * gb
    assert headroom.measure() == 17 * gb
    device.peak_bytes = 75 * gb
    assert headroom.measure() == 0

"""Real daemons, and an object store behind a proxy that misbehaves."""

import os
import time
import traceback
from itertools import count

import pytest
import torch
from torch import nn

from ckptd.storage import open_storage
from ckptd_client import CheckpointError, Client, SaveError, Sharded, checkpoints, read
from support.buckets import KEY_ID, SECRET
from support.commands import ckpt
from support.daemons import wait_until
from support.proxy import Proxy, Response, error
from support.states import assert_same, save
from support.worlds import run_ranks

# Where the proxy makes the fault, the server behind it makes no difference.
on_moto = pytest.mark.parametrize("server", ["moto"], indirect=True)
# Enough numbers for an upload in two parts.
LARGE = 5_000_000


def state_at(step, size=1000):
    return {"model": {"w": torch.arange(size, dtype=torch.int32) + step}}


@pytest.fixture
def proxy(bucket, server, monkeypatch):
    """Stands before a root that holds step 1."""
    save(bucket, state_at(1))
    started = Proxy(server.endpoint)
    monkeypatch.setenv("AWS_ENDPOINT_URL", started.endpoint)
    yield started
    started.stop()


def assert_sound(bucket, proxy, steps):
    assert proxy.fired
    proxy.heal()
    assert [checkpoint.step for checkpoint in checkpoints(bucket)] == steps
    assert [each["faults"] for each in ckpt("verify", bucket, "--json")] == [[]] * len(steps)
    assert_same(read(checkpoints(bucket)[0]), state_at(1))


def first_try(matches):
    """Picks the first request that matches for each object."""
    seen = set()

    def when(request):
        path = request.target.partition("?")[0]
        if is_picked := matches(request) and path not in seen:
            seen.add(path)
        return is_picked

    return when


def is_shard_upload(request):
    return request.method == "PUT" and ".safetensors" in request.target


def is_conditional(request):
    return request.method == "PUT" and "if-none-match" in request.headers


def is_completion(request):
    return request.method == "POST" and "uploadId" in request.target


def report_failure(request, forward):
    forward(request)
    return error(500, "InternalError")


def hang_up_after(request, forward):
    forward(request)


@on_moto
@pytest.mark.parametrize(("status", "code"), [(500, "InternalError"), (503, "SlowDown")])
def test_passing_errors_are_ridden_out(bucket, proxy, status, code):
    numbers = count()
    proxy.inject(lambda *_: error(status, code), lambda _: next(numbers) % 4 == 0)
    assert_same(read(save(bucket, state_at(2, LARGE), 2)), state_at(2, LARGE))
    assert_sound(bucket, proxy, [1, 2])


@on_moto
def test_requests_that_time_out_and_land_late_do_no_harm(bucket, proxy, monkeypatch):
    def delay(request, forward):
        time.sleep(0.8)
        return forward(request)

    monkeypatch.setenv("CKPTD_REQUEST_SECONDS", "0.5")
    with Client(bucket) as client:
        proxy.inject(delay, first_try(lambda r: is_conditional(r) or is_shard_upload(r)))
        assert_same(read(client.save_async(2, state_at(2)).result()), state_at(2))
    assert_sound(bucket, proxy, [1, 2])


@pytest.mark.parametrize(
    ("matches", "fault"),
    [
        (is_conditional, report_failure),
        (is_completion, report_failure),
        (is_completion, hang_up_after),
    ],
)
def test_a_success_that_is_reported_as_failure_still_commits(bucket, proxy, fault, matches):
    proxy.inject(fault, first_try(matches))
    assert_same(read(save(bucket, state_at(2, LARGE), 2)), state_at(2, LARGE))
    assert_sound(bucket, proxy, [1, 2])


@on_moto
def test_listings_are_read_to_their_last_page(bucket, server, proxy):
    truncated = []

    def shorten(request, forward):
        request.target += "&max-keys=1"
        response = forward(request)
        truncated.append(b"<IsTruncated>true" in response.body)
        return response

    proxy.inject(shorten, lambda request: "list-type" in request.target)
    with Client(bucket) as client:
        assert client.resume(state_at(0)).step == 1
        for step in (2, 3):
            client.save_async(step, state_at(step), name="last", overwrite=True)
    assert [checkpoint.step for checkpoint in checkpoints(bucket)] == [1, 3]
    assert any(truncated)
    assert len({key.partition("/")[0] for key in server.keys(bucket)} - {".ckptd"}) == 2
    assert_sound(bucket, proxy, [1, 3])


@on_moto
def test_a_store_that_ignores_conditional_writes_is_refused(bucket, server, proxy):
    def ignore_condition(request, forward):
        del request.headers["if-none-match"]
        return forward(request)

    before = server.keys(bucket)
    proxy.inject(ignore_condition, is_conditional)
    with pytest.raises(SaveError, match="ignores conditional writes"):
        Client(bucket)
    assert server.keys(bucket) == before
    assert_sound(bucket, proxy, [1])


def _save_half(rank, bucket, sockets, endpoints):
    os.environ["AWS_ENDPOINT_URL"] = endpoints[rank]
    half = Sharded((2000,), [((1000 * rank,), torch.ones(1000))])
    with Client(bucket, socket=sockets[rank], timeout=2) as client, pytest.raises(SaveError):
        client.save_async(2, {"model": {"w": half}}).result()


@on_moto
@pytest.mark.parametrize("victim", [0, 1], ids=["leader", "follower"])
def test_a_node_that_is_cut_off_fails_the_save_everywhere(
    bucket, server, proxy, start_daemon, victim
):
    outcomes, cut = f"{bucket}/.ckptd/outcomes", []
    earlier = server.keys(outcomes)

    def is_cut_off(request):
        """From its first shard, until the other node has given up on it."""
        if is_shard_upload(request):
            cut.append(request)
        return cut and server.keys(outcomes) == earlier

    proxy.inject(lambda *_: None, is_cut_off)
    endpoints = [proxy.endpoint if rank == victim else server.endpoint for rank in range(2)]
    run_ranks(2, _save_half, bucket, [start_daemon().socket for _ in range(2)], endpoints)
    assert_sound(bucket, proxy, [1])
    # The node that was cut off clears up once it is back, which its ranks do not wait for.
    wait_until(lambda: not any(key.startswith("step-00000002") for key in server.keys(bucket)))


def as_xml(status, text):
    return error(status, "AccessDenied", text)


def as_text(status, text):
    return Response(status, text.encode())


@on_moto
@pytest.mark.parametrize(("status", "answer"), [(403, as_xml), (400, as_text)])
def test_credentials_that_a_server_echoes_go_no_further(
    bucket, server, proxy, daemon, monkeypatch, caplog, status, answer
):
    signatures = []

    def echo(request, forward):
        signatures.append(request.headers["authorization"].rpartition("=")[2])
        return answer(status, f"{SECRET} {request.headers}")

    monkeypatch.setenv("AWS_SESSION_TOKEN", token := "dummy-token")
    proxy.inject(echo, is_shard_upload)
    with Client(bucket, socket=daemon.socket) as client, pytest.raises(SaveError) as in_save:
        client.save_async(2, state_at(2)).result()
    proxy.inject(echo, is_conditional)
    with pytest.raises(CheckpointError) as in_claim:
        Client(bucket, socket=daemon.socket)
    assert_sound(bucket, proxy, [1])
    stored = b"".join(map(open_storage(bucket).read, server.keys(bucket))).decode("latin-1")
    assert f"status code: {status}" in stored
    errors = [line for e in (in_save, in_claim) for line in traceback.format_exception(e.value)]
    said = "".join([stored, daemon.log(), caplog.text, *errors])
    assert [secret for secret in (KEY_ID, SECRET, token, *signatures) if secret in said] == []


@on_moto
def test_with_most_weights_frozen_later_saves_upload_little_more_than_what_changed(bucket, proxy):
    model = nn.Sequential(*(nn.Linear(1000, 1000, bias=False) for _ in range(10)))
    trained = model.requires_grad_(False)[4].requires_grad_().weight
    shares = []
    for steps in ([2, 3], [4]):
        with Client(bucket) as client:
            for step in steps:
                trained.data += 1
                before = proxy.uploaded_bytes
                client.save_async(step, {"model": model}).result()
                shares.append((proxy.uploaded_bytes - before) / trained.nbytes)
    assert shares[0] > 10
    assert all(1 < share <= 1.1 for share in shares[1:]), shares
    assert_same(read(bucket)["model"], model.state_dict())

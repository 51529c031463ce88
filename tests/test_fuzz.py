"""Hostile frames, manifests, indexes and values. FUZZ=20000 runs each for longer."""

import os
import random
import shutil
import socket
from contextlib import suppress
from pathlib import Path

import msgspec
import psutil
import pytest
import torch

from ckptd import launch, linux, protocol
from ckptd.catalog.listing import find
from ckptd.catalog.runs import claim_run
from ckptd.catalog.verify import verify
from ckptd.format.image import lay_out
from ckptd.format.index import Piece, Request, Shard
from ckptd.format.retention import Policy
from ckptd.storage import PosixStorage
from ckptd_client import CheckpointError, Client, CorruptError, checkpoints, load, read
from ckptd_client.state.codecs import BY_TAG
from support.mutation import ODDITIES, mutate, seal, unseal
from support.states import save, train, training_state

ROUNDS = int(os.environ.get("FUZZ", "300"))
GOLDEN = Path(__file__).parent / "golden" / "version-1"
VAST = ["range", ["list", [0, 2**40, 1]]]


@pytest.fixture(params=["two ranks", "training"])
def checkpoint(request, tmp_path):
    if request.param == "two ranks":
        return shutil.copytree(GOLDEN, tmp_path / "copy")
    train(state := training_state())
    del state["rng"]
    return save(tmp_path / "root", state).path


def is_refused(checkpoint):
    """Open it in every way. Any error but ckptd's own fails the test."""
    state = training_state()
    del state["rng"]
    refusals = 0
    for attempt in (
        lambda: read(checkpoint, rank=0),
        lambda: read(checkpoint, items=["model"]),
        lambda: load(checkpoint, state, strict=False),
        lambda: verify(find(PosixStorage(checkpoint)), lambda *_: None),
    ):
        try:
            attempt()
        except CheckpointError as error:
            refusals += isinstance(error, CorruptError)
    return refusals > 0


@pytest.mark.parametrize("target", ["manifest", "index", "tree"])
def test_a_checkpoint_with_sound_checksums_and_unsound_contents(checkpoint, target):
    manifest, (index, *others) = unseal(checkpoint)
    outcomes = set()
    for seed in range(ROUNDS // 3):
        chance = random.Random(seed)
        if target == "manifest":
            seal(checkpoint, manifest, [index, *others], lambda m, c=chance: mutate(m, c))
        elif target == "index":
            seal(checkpoint, manifest, [mutate(index, chance), *others])
        else:
            item = chance.choice(sorted(index["items"]))
            node = mutate(msgspec.msgpack.decode(index["items"][item]), chance)
            items = {**index["items"], item: msgspec.msgpack.encode(node)}
            seal(checkpoint, manifest, [{**index, "items": items}, *others])
        outcomes.add(is_refused(checkpoint))
    assert outcomes == {True, False}


def with_value(checkpoint, node):
    manifest, [index] = unseal(checkpoint)
    index["items"][""] = msgspec.msgpack.encode(["dict", ["x"], [node]])
    seal(checkpoint, manifest, [index])
    return checkpoint


def test_no_value_is_much_larger_than_its_encoding(root):
    checkpoint = save(root, {"x": 1}).path
    before = psutil.Process().memory_info().rss
    kept = []
    for tag in BY_TAG:
        for inner in (
            *ODDITIES[:20],
            *(VAST, "1e999999999", ["list", [VAST, None]], ["list", ["list", VAST]]),
            ["list", ["<f8", ["list", [1]], 2**31]],
        ):
            with suppress(CheckpointError):
                kept.append(read(with_value(checkpoint, [tag, inner])))
    assert {"x": range(2**40)} == read(with_value(checkpoint, VAST))
    assert psutil.Process().memory_info().rss - before < 50 << 20


def test_a_tree_that_is_nested_too_deeply_is_refused(root):
    node = 1
    for _ in range(200):
        node = ["list", [node]]
    with pytest.raises(CorruptError, match="nested too deeply"):
        read(with_value(save(root, {"x": 1}).path, node))


@pytest.mark.parametrize(
    "path", ["../outside", "/etc/hostname", "../rank-00000-part-000.safetensors"]
)
def test_an_index_cannot_name_a_file_outside(root, path):
    checkpoint = save(root, {"w": torch.ones(3)}).path
    manifest, [index] = unseal(checkpoint)
    index["shards"][0]["path"] = path
    seal(checkpoint, manifest, [index])
    with pytest.raises(CorruptError, match="outside its checkpoint"):
        read(checkpoint)


@pytest.mark.parametrize("name", ["manifest.json", "ranks/00000.index", "tensors/*"])
@pytest.mark.parametrize("stand_in", ["pipe", "device", "vast"])
def test_files_that_never_end_are_refused(root, name, stand_in):
    checkpoint = save(root, {"w": torch.ones(3)}).path
    [path] = checkpoint.glob(name)
    path.unlink()
    if stand_in == "pipe":
        os.mkfifo(path)
    elif stand_in == "device":
        path.symlink_to("/dev/zero")
    else:
        with path.open("wb") as file:
            file.truncate(1 << 40)
    with pytest.raises(CorruptError, match=path.name):
        read(checkpoint)


def conversation(root):
    """All that a sound rank says in one save, as plain data."""
    run = claim_run(PosixStorage(root))
    piece = Piece(("w",), "uint8", (4,), "shard", (0,), (4,), 0)
    header = lay_out([piece], ["w"])
    shard = Shard("tensors/rank-00000-part-000.safetensors", 4100, len(header), 4096, [piece])
    items = {"": msgspec.msgpack.encode(["dict", ["w"], [["tensor"]]])}
    messages = [
        protocol.Hello(protocol.VERSION, 0, bytes(root), *run, 0, 1, 0o22, 0.5, Policy(), 0),
        protocol.Part(0, 0, 0, shard),
        protocol.Seal(0, 1, Request(1, "fuzzed", True, {}, 0.0), items, {}, {"note": b"x"}),
        protocol.Forget(0),
        protocol.Settle(),
    ]
    return msgspec.msgpack.decode(msgspec.msgpack.encode(messages))


def frames(messages, chance):
    for message in messages:
        if isinstance(message, dict) and "shard" in message:
            message = {**message, "shard": msgspec.msgpack.encode(message["shard"])}
        frame = b"i" + msgspec.msgpack.encode(message)
        if chance.random() < 0.03:
            at = chance.randrange(len(frame))
            frame = frame[:at] + chance.randbytes(chance.randrange(3)) + frame[at + 1 :]
        yield frame


def test_no_conversation_harms_the_daemon(tmp_path, daemon):
    with open(linux.sealed_memfd("test", 8192), "wb") as memory:
        for seed in range(ROUNDS):
            chance = random.Random(seed)
            messages = mutate(conversation(tmp_path / "roots" / str(seed)), chance)
            with launch.connect(daemon.socket) as sock, suppress(OSError):
                sock.settimeout(30)
                for frame in frames(messages, chance):
                    socket.send_fds(sock, [frame], [memory.fileno()])
                sock.shutdown(socket.SHUT_WR)
                sock.recv(4096)
    with Client(tmp_path / "sound", socket=daemon.socket) as client:
        client.save_async(1, {"x": 1})
    committed = [c for root in (tmp_path / "roots").iterdir() for c in checkpoints(root)]
    assert 0 < len(committed) < ROUNDS
    assert {path.name for path in tmp_path.iterdir() if path.is_dir()} == {"roots", "sound"}
    assert "Traceback" not in daemon.log()

"""The format is what docs/format.md says, and released versions of it stay readable."""

import json
import shutil
from math import inf, prod
from pathlib import Path

import msgspec
import pytest
import torch
import xxhash
from safetensors import safe_open

from ckptd.format import manifest
from ckptd_client import CheckpointError, Client, CorruptError, checkpoints, load, read
from support import golden
from support.dtypes import sample_of_every_dtype, strided_views
from support.states import assert_same, bits, save
from support.worlds import run_ranks

GOLDEN = Path(__file__).parent / "golden"


@pytest.fixture(params=["golden", "written today"])
def checkpoint(request, root):
    if request.param == "golden":
        return GOLDEN / "version-1"
    run_ranks(2, golden.write, root)
    return checkpoints(root)[0].path


def test_the_golden_state_opens_whole(checkpoint):
    state = {**golden.model_and_optimizer(0), "rows": torch.zeros_like(golden.ROWS), "values": None}
    assert load(checkpoint, state, strict="raise_unexpected").step == 7
    assert_same(state["model"].state_dict(), golden.model_and_optimizer(1)["model"].state_dict())
    [moments] = state["optimizer"].state.values()
    assert_same(moments, {"momentum_buffer": torch.ones(3, 2).bfloat16()})
    assert state["optimizer"].param_groups[0]["lr"] == 0.5
    assert_same((state["rows"], state["values"]), (golden.ROWS, golden.VALUES))
    for rank in (0, 1):
        own = read(checkpoint, rank=rank)
        assert (own["cursor"], own["own"].item()) == (rank, rank + 0.5j)
    assert checkpoints(checkpoint.parent)[0].metrics == {"loss": 0.25, "diverged": inf}
    assert (checkpoint / "notes" / "hello.txt").read_bytes() == b"hello\n"


def read_as_documented(checkpoint):
    """Every shared tensor, verified, by a reader that uses none of ckptd's code."""
    text = (checkpoint / "manifest.json").read_bytes()
    envelope = json.loads(text)
    body = text[text.index(b'"checkpoint":') + 13 : text.rindex(b"}")]
    assert (envelope["format"], envelope["version"]) == ("ckptd", 1)
    assert envelope["digest"] == xxhash.xxh3_128_hexdigest(b"1\n" + body)
    found, pieces = envelope["checkpoint"], {}
    for rank, digest in enumerate(found["indexes"]):
        data = (checkpoint / f"ranks/{rank:05d}.index").read_bytes()
        assert xxhash.xxh3_128_hexdigest(data[:-32]) == data[-32:].decode() == digest
        for shard in msgspec.msgpack.decode(data[:-32])["shards"]:
            image, block = (checkpoint / shard["path"]).read_bytes(), shard["block_bytes"]
            spans = [image[: shard["header_bytes"]]]
            for key, dtype, _, _, offset, size, start in shard["pieces"]:
                spans.append(image[start : start + prod(size) * getattr(torch, dtype).itemsize])
                pieces[rank, *key, *offset] = bytearray(spans[-1])
            blocks = [span[at : at + block] for span in spans for at in range(0, len(span), block)]
            assert b"".join(map(xxhash.xxh3_64_digest, blocks)) == shard["sums"]
            assert len(image) == shard["size"] == sum(map(len, spans))
    tensors = {}
    for entry in (entry for entry in found["tensors"] if not entry.get("per_rank")):
        whole = torch.empty(entry["shape"], dtype=getattr(torch, entry["dtype"]))
        for rank, offset, size in found["layouts"][entry["layout"]]:
            data = pieces[rank, *entry["key"], *offset]
            box = tuple(slice(at, at + n) for at, n in zip(offset, size, strict=True))
            whole[box] = torch.frombuffer(data, dtype=whole.dtype).view(size)
        tensors[tuple(entry["key"])] = whole
    return tensors


def test_a_stranger_can_read_it(checkpoint):
    expected = {
        ("model", "embed.weight"): torch.arange(6.0).view(3, 2),
        ("optimizer", "state", "embed.weight", "momentum_buffer"): torch.ones(3, 2).bfloat16(),
        ("rows",): golden.ROWS,
    }
    assert_same(read_as_documented(checkpoint), expected)


def test_every_shard_opens_with_the_safetensors_library(root):
    tensors = {**sample_of_every_dtype(1), **strided_views(1)}
    [path] = save(root, {"item": tensors}).path.glob("*/*.safetensors")
    with safe_open(path, "pt") as shard:
        assert shard.metadata()["format"] == "pt"
        assert set(shard.keys()) == set(tensors)
        for name, tensor in tensors.items():
            assert bits(shard.get_tensor(name)) == bits(tensor), name
        assert_same(shard.get_tensor("bfloat16, transposed"), tensors["bfloat16, transposed"])
        assert_same(shard.get_tensor("float4_e2m1fn_x2"), tensors["float4_e2m1fn_x2"])


def test_a_newer_version_is_refused_by_name_and_never_passed_over(root, monkeypatch):
    save(root, {"x": 1}, 1)
    with Client(root) as client:
        path = client.save_async(2, {"x": 2}).result().path / "manifest.json"
        found = manifest.decode_manifest(path.read_bytes(), manifest.Manifest, "")
        with monkeypatch.context() as patch:
            patch.setattr(manifest, "VERSION", 2)
            path.write_bytes(manifest.encode_manifest(found))
        with pytest.raises(CheckpointError, match=r"format version 2.* reads version 1\. Upgrade"):
            client.resume({"x": 0})


def test_no_flipped_byte_in_a_manifest_or_index_goes_unnoticed(tmp_path):
    copy = shutil.copytree(GOLDEN / "version-1", tmp_path / "copy")
    for path in (copy / "manifest.json", copy / "ranks" / "00001.index"):
        sound = path.read_bytes()
        for position in range(0, len(sound), 3):
            path.write_bytes(
                sound[:position] + bytes([sound[position] ^ 2]) + sound[position + 1 :]
            )
            with pytest.raises(CorruptError, match=path.name):
                read(copy, rank=1)
        path.write_bytes(sound)

"""Seeded damage to decoded documents, and sealing them again so that no checksum gives it away."""

import copy

import msgspec

from ckptd.format.checksums import digest

ODDITIES = [
    *(None, True, -1, 0, 1, 3, 4096, 2**31, 2**40, 2**62, 2**63 + 5, 0.5, 1e300),
    *("", "x", "../../x", "/dev/zero", "x\0y", "float32", "tensor", "tie", "dict", "module"),
    *([], [[]], [2**40, 2**40], {}, {"x": 1}, ["tensor"], ["tie", []], ["list", []]),
]


def mutate(document, random):
    """Replace, remove or repeat one element, at any depth."""
    top = [copy.deepcopy(document)]
    places = list(_places(top))
    holder, name = random.choice(places[1:] or places)
    match random.randrange(6):
        case 0 if holder is not top:
            del holder[name]
        case 1 if isinstance(holder, list):
            holder.insert(name, holder[name])
        case 2:
            other, its_name = random.choice(places)
            holder[name] = copy.deepcopy(other[its_name])
        case _:
            holder[name] = copy.deepcopy(random.choice(ODDITIES))
    return top[0]


def _places(holder):
    for name in list(holder) if isinstance(holder, dict) else range(len(holder)):
        yield holder, name
        if isinstance(holder[name], list | dict):
            yield from _places(holder[name])


def unseal(checkpoint):
    """The manifest and each rank's index, as plain data."""
    manifest = msgspec.json.decode((checkpoint / "manifest.json").read_bytes())["checkpoint"]
    paths = sorted((checkpoint / "ranks").iterdir())
    return manifest, [msgspec.msgpack.decode(path.read_bytes()[:-32]) for path in paths]


def seal(checkpoint, manifest, indexes, change_manifest=lambda manifest: manifest):
    digests = []
    for rank, index in enumerate(indexes):
        body = msgspec.msgpack.encode(index)
        digests.append(digest(body))
        (checkpoint / f"ranks/{rank:05d}.index").write_bytes(body + digests[-1].encode())
    body = msgspec.json.encode(change_manifest({**manifest, "indexes": digests}))
    envelope = {"format": "ckptd", "version": 1, "digest": digest(b"1\n" + body)}
    envelope["checkpoint"] = msgspec.Raw(body)
    (checkpoint / "manifest.json").write_bytes(msgspec.json.encode(envelope))

"""A load, on all ranks together: match keys, agree that they fit, and only then change anything."""

import logging
import os
from collections import defaultdict
from collections.abc import MutableMapping
from typing import Any, NamedTuple

from ckptd.catalog.listing import find
from ckptd.catalog.reader import Reader
from ckptd.catalog.watch import DEFAULT_TIMEOUT
from ckptd.errors import MismatchError
from ckptd.format.names import dotted
from ckptd.storage import Storage
from ckptd_client.devices import Devices
from ckptd_client.formats.foreign import STATE_DICTS, Foreign
from ckptd_client.formats.recognition import Found, find_all, open_found
from ckptd_client.loading import strictness
from ckptd_client.loading.fill import run_fills
from ckptd_client.loading.inheritance import Inheritance
from ckptd_client.loading.match import Matcher
from ckptd_client.loading.renamed import Renamed
from ckptd_client.loading.report import Finding, LoadReport
from ckptd_client.loading.saved import Rename, Root
from ckptd_client.loading.spelling import item_for_weights
from ckptd_client.loading.strictness import Strict
from ckptd_client.loading.targets import Targets
from ckptd_client.ranks import Group, Ranks
from ckptd_client.staging.steps import fence
from ckptd_client.state.collector import collector_paused

_log = logging.getLogger("ckptd")

State = MutableMapping[str, Any]


class Options(NamedTuple):
    ranks: Ranks
    strict: Strict
    rename: Rename
    inheritance: Inheritance | None = None
    # For waits on a device.
    timeout: float = DEFAULT_TIMEOUT


def load(
    path: str | os.PathLike[str],
    state: State,
    *,
    strict: Strict = True,
    rename: Rename = None,
    group: Group = None,
    distributed: bool = True,
) -> LoadReport:
    """Fill `state` from a checkpoint, or from the latest under a root. Needs no daemon.

    `path` may also be a Hugging Face, PEFT or DCP folder, or a safetensors or torch.save file.

    Call it on every rank of `group` (default: the world, if there is one), or pass
    `distributed=False`. Items that `state` leaves out are not read.

    Args:
        strict: True raises MismatchError, before anything changes, unless keys and shapes all
            match. False loads what matches and warns of the rest. Also takes one of Megatron's
            mode names, or a dict of any of these by item name.
        rename: Maps each saved dotted key to the one that is wanted.
    """
    ranks = Ranks(group, distributed)
    found = ranks.first(lambda: find_all(path)[-1])
    return load_entry(found, state, Options(ranks, strict, rename))


def load_step(storage: Storage, step: int | None, state: State, options: Options) -> LoadReport:
    return load_entry(options.ranks.first(lambda: find(storage, step)), state, options)


@collector_paused()
def load_entry(entry: Found, state: State, options: Options) -> LoadReport:
    if not isinstance(state, MutableMapping):
        raise TypeError(f"state must be a dict such as {{'model': model}}, not {type(state)}.")
    fence()
    ranks = options.ranks
    attempt = _Attempt(entry, state, options)
    replies = ranks.each(attempt.match)
    strictness.check(options.strict, {item for _, _, items in replies for item in items})
    findings = list({(f.kind, f.key): f for found, _, _ in replies for f in found}.values())
    if unwanted := {finding.key for finding in findings if finding.kind == "unexpected"}:
        wanted = set().union(*ranks.each(lambda: attempt.wanted_among(unwanted)))
        findings = [f for f in findings if f.kind != "unexpected" or f.key not in wanted]
    _judge(entry, findings, options, any(matched for _, matched, _ in replies))
    from_memory = sum(ranks.each(attempt.read))
    ranks.each(attempt.finish)
    keys = {kind: [f.key for f in findings if f.kind == kind] for kind in _REPORTED}
    return LoadReport(attempt.step, entry.path, skipped=[], bytes_from_memory=from_memory, **keys)


_REPORTED = ("missing", "unexpected", "mismatched", "cast")


class _Attempt:
    """This rank's part, in steps. After each, the ranks learn whether all of them got through."""

    def __init__(self, entry: Found, state: State, options: Options) -> None:
        self._entry = entry
        self._state = state
        self._ranks, _, self._rename, self._inheritance, timeout = options
        self._devices = Devices(self._ranks.node.cores, timeout)

    def match(self) -> tuple[list[Finding], int, list[str]]:
        reader = open_found(self._entry, quietly=self._ranks.rank > 0)
        if isinstance(reader, Foreign) and not (self._rename or self._state.keys() & STATE_DICTS):
            reader.call_weights(item_for_weights(self._state))
        self.step = reader.step
        is_same_world = reader.world_size == self._ranks.size
        root = Root(reader, self._ranks.rank if is_same_world else None)
        self._targets = Targets(reader)
        matcher = Matcher(self._targets, self._rename, is_same_world)
        saved = Renamed.of(root, self._rename) if self._rename else root
        self._finish = matcher.match_state(self._state, saved)
        return self._targets.findings, self._targets.matched, list(self._state)

    def wanted_among(self, keys: set[str]) -> set[str]:
        return keys.intersection(map(dotted, self._targets.wanted))

    def read(self) -> int:
        reader = self._targets.reader
        if self._inheritance and isinstance(reader, Reader):
            reader.images = self._inheritance.images(reader.manifest.id)
        from_memory = run_fills(reader, self._targets.fills, self._ranks.size > 1, self._devices)
        return from_memory if self._inheritance else 0

    def finish(self) -> None:
        self._finish()


def _judge(entry: Found, findings: list[Finding], options: Options, any_match: bool) -> None:
    if not any_match:
        raise MismatchError(
            f"Nothing in {entry.path} matches the state:\n{strictness.describe(findings)}\n"
            "Use the names it was saved under (read() shows them), or map them with rename=."
        )
    if fatal := strictness.calling_for("raise", options.strict, findings):
        raise MismatchError(
            f"{entry.path} does not fit the state, and nothing was loaded:\n"
            f"{strictness.describe(fatal)}\n"
            "To load the rest, pass strict=False, or a dict such as strict={'model': False}."
        )
    if options.ranks.rank == 0:
        if warned := strictness.calling_for("warn", options.strict, findings):
            _log.warning("%s loads only in part:\n%s", entry.path, strictness.describe(warned))
        warn_of_notes(findings)


def warn_of_notes(findings: list[Finding]) -> None:
    notes: defaultdict[str, list[str]] = defaultdict(list)
    for finding in findings:
        if finding.kind == "note":
            notes[finding.detail].append(finding.key)
    for note, (first, *more) in notes.items():
        _log.warning("%r%s %s.", first, f" (with {len(more)} more)" if more else "", note)

"""Checking the arguments of a save, before any of it is staged."""

import operator
import os
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from ckptd.errors import SaveError
from ckptd.format.index import Request
from ckptd.format.names import (
    BARE,
    MAX_NAME_BYTES,
    folders_of,
    is_attachment_path,
    is_name,
    item_folder,
    step_name,
)
from ckptd.storage import Place, open_storage
from ckptd_client.staging.plan import Plan

# Values and files travel in one message, and are held in memory by the daemon.
MAX_VALUE_BYTES = 1 << 30


class Call(NamedTuple):
    """The arguments of `save_async`, as yet unchecked."""

    step: Any
    state: Mapping[str, Any]
    metrics: Mapping[str, Any] | None
    files: Mapping[str, bytes] | None
    name: str | None
    overwrite: bool
    export_hf: Any = None
    # Gives more files, once it is known where each tensor goes.
    files_for_plan: Callable[[Plan], dict[str, bytes]] | None = None


def export_destination(call: Call) -> Place | None:
    if call.export_hf is None:
        return None
    if not (isinstance(call.export_hf, str | os.PathLike) and os.fspath(call.export_hf)):
        raise SaveError(f"export_hf must be the path of a folder, not {call.export_hf!r:.60}.")
    return open_storage(call.export_hf).root


def make_request(call: Call) -> Request:
    step, _, metrics, _, name, overwrite, *_ = call
    if not hasattr(step, "__index__") or not 0 <= (step := operator.index(step)) < 2**63:
        raise SaveError(
            f"step must be an integer from 0 up, as in save_async(100, state), not {step!r:.60}."
        )
    if name is not None and not (isinstance(name, str) and is_name(name)):
        raise SaveError(
            f"name={name!r} must be one folder's name: printable, without '/', not starting with "
            f"'.', and at most {MAX_NAME_BYTES} bytes."
        )
    numbers = {}
    for metric, value in _entries("metrics", metrics):
        try:
            numbers[str.__str__(metric)] = float(value.item() if hasattr(value, "item") else value)
        except (TypeError, ValueError, RuntimeError):
            raise SaveError(
                f"metrics must map names to single numbers, unlike {metric!r}: {value!r:.60}. Put "
                "anything else in state."
            ) from None
    return Request(step, name or step_name(step), bool(overwrite), numbers, time.time())


def make_attachments(files: Mapping[str, bytes] | None) -> dict[str, bytes]:
    for path, data in _entries("files", files):
        if not (isinstance(path, str) and is_attachment_path(path)):
            raise SaveError(
                f"files: {path!r} must be a relative path, with no part that starts with '.', and "
                "not one that the checkpoint itself uses."
            )
        if not isinstance(data, bytes | bytearray | memoryview):
            raise SaveError(f"files: {path!r} must be bytes, not {type(data).__name__}. Encode it.")
    return {path: bytes(data) for path, data in (files or {}).items()}


def check_contents(items: dict[str, bytes], attachments: dict[str, bytes]) -> None:
    if attachments:
        folders = folders_of(attachments) | set(map(item_folder, [*items, BARE]))
        if clash := min(folders & attachments.keys(), default=None):
            raise SaveError(f"files: {clash!r} is also the name of a folder. Choose another.")
    sizes = {name: len(data) for name, data in (*items.items(), *attachments.items())}
    if sum(sizes.values()) > MAX_VALUE_BYTES:
        largest = max(sizes, key=sizes.__getitem__) or "the top level"
        raise SaveError(
            f"Values and files come to {sum(sizes.values())} bytes, most of them in {largest}, and "
            f"the limit is {MAX_VALUE_BYTES}. Keep bulk data in tensors or NumPy arrays."
        )


def _entries(argument: str, value: Mapping[str, Any] | None) -> Iterable[tuple[str, Any]]:
    if value is not None and not isinstance(value, Mapping):
        raise SaveError(f"{argument} must be a dict by name, not {type(value).__name__}.")
    return (value or {}).items()

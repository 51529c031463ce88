"""A root in an object store: S3, Google Cloud Storage or Azure, through obstore."""

import copy
import errno
import io
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import datetime, timedelta
from functools import lru_cache
from typing import Any, BinaryIO, TypeVar

from obstore import exceptions
from obstore.store import from_url

from ckptd.errors import CheckpointError, CorruptError
from ckptd.storage.base import MAX_READ_BYTES, Storage
from ckptd.storage.seekable import RangedFile
from ckptd.storage.settings import TIMEOUT, from_environment, redacted
from ckptd.storage.url import Url

T = TypeVar("T")

_PART_BYTES = 16 << 20
# S3 allows 10,000.
_MOST_PARTS = 9000
_PARTS_AT_ONCE = 4
_REQUEST_SECONDS = 120.0
# obstore retries what it knows to be safe. Everything here is, so this covers the rest.
_TRIES = 4
_REFUSALS = (exceptions.PermissionDeniedError, exceptions.UnauthenticatedError)
# Where in obstore's message the server's answer begins. A gateway's need not be XML.
_ANSWER = re.compile(r"<|(?<=status code: \d{3})|(?<=error response)")
# A folder's name is never used twice, so its removal can be recorded for good.
_REMOVED = ".ckptd/removed"


class BucketStorage(Storage):
    root: Url
    is_bucket = True
    read_threads = 16

    def __init__(self, root: Url, settings: Mapping[str, str] | None = None) -> None:
        self.root = root
        self.settings = from_environment(root.scheme) if settings is None else dict(settings)
        try:
            self._store = _connect(root.scheme, root.bucket, frozenset(self.settings.items()))
        except (exceptions.BaseError, ValueError) as error:
            raise CheckpointError(f"Cannot open {root}: {self._describe(error)}") from None

    def at(self, folder: str) -> Storage:
        return self._rooted(self.root / folder)

    def anchored(self) -> Storage:
        return self

    def names(self, folder: str) -> list[str]:
        prefix = self._key(folder)
        found = self._request(lambda: self._store.list_with_delimiter(prefix or None))
        keys = [*found["common_prefixes"], *(each["path"] for each in found["objects"])]
        # Some programs mark a folder by an object of its name.
        return list({key.rpartition("/")[2] for key in keys if key != prefix})

    def is_file(self, path: str) -> bool:
        with suppress(FileNotFoundError):
            return bool(self._key(path) and self._head(path))
        return False

    def size(self, path: str) -> int:
        return int(self._head(path)["size"])

    def read(self, path: str, limit: int = MAX_READ_BYTES) -> bytes | None:
        def fetch() -> bytes:
            found = self._store.get(self._key(path))
            if (size := found.meta["size"]) > limit:
                where = self.root / path
                raise CorruptError(f"{where} has {size} bytes, over the limit of {limit}")
            return bytes(found.bytes())

        with suppress(FileNotFoundError):
            return self._request(fetch)
        return None

    def read_tail(self, path: str, nbytes: int) -> bytes | None:
        with suppress(FileNotFoundError):
            # Azure takes no range from the end.
            tail = (
                {"offset": max(self.size(path) - nbytes, 0)} if self.root.scheme == "az" else None
            )
            options = {"range": tail or {"suffix": nbytes}}
            return bytes(
                self._request(lambda: self._store.get(self._key(path), options=options).bytes())
            )
        return None

    def read_into(
        self, path: str, offset: int, buffer: memoryview, needed: int, *, cached: bool
    ) -> int:
        data = self._range(path, offset, needed)
        buffer[: len(data)] = data
        return len(data)

    def open(self, path: str) -> BinaryIO:
        return io.BufferedReader(RangedFile(self, path), 64 << 10)

    def make_folder(self, folder: str, *, durable: bool = False) -> None:
        pass

    def sync(self, folder: str) -> None:
        pass

    def put(self, path: str, data: bytes, *, via: str, durable: bool = True) -> None:
        self._request(lambda: self._store.put(self._key(path), data, use_multipart=False))

    def create(self, path: str, data: bytes, *, via: str, sync: bool = True) -> bytes:
        def create() -> bytes:
            try:
                self._store.put(self._key(path), data, mode="create")
            except (exceptions.AlreadyExistsError, exceptions.PreconditionError):
                # That may be our own first try, or a race that nobody has won yet.
                if (winner := self.read(path)) is None:
                    raise
                return winner
            return data

        return self._request(create)

    def put_image(
        self, path: str, pages: memoryview, size: int, *, via: str, progress: Callable[[], None]
    ) -> None:
        image, step = pages[:size], _part_bytes(size)

        def parts() -> Iterator[memoryview]:
            # Given as slices, they are not copied.
            for at in range(0, size, step):
                progress()
                yield image[at : at + step]

        def upload() -> Any:
            if size <= step:
                return self._store.put(self._key(path), image, use_multipart=False)
            return self._store.put(
                self._key(path), parts(), chunk_size=step, max_concurrency=_PARTS_AT_ONCE
            )

        self._request(upload, may_be_absent=False)

    def copy(self, source: str, path: str, *, via: str) -> None:
        self._head(source)  # Some stores call a missing source a bad request, which is retried.
        self._request(lambda: self._store.copy(self._key(source), self._key(path)))

    def write_pages(self, path: str, pages: Iterable[memoryview], size: int) -> None:
        failures: list[BaseException] = []

        def copies() -> Iterator[bytes]:
            left = size
            try:
                for page in pages:
                    yield bytes(page[:left])
                    left -= len(page)
            except BaseException as error:  # obstore would turn it into one of its own.
                failures.append(error)
                raise

        try:
            self._store.put(
                self._key(path),
                copies(),
                chunk_size=_part_bytes(size),
                max_concurrency=_PARTS_AT_ONCE,
            )
        except (exceptions.BaseError, OSError) as error:
            raise (failures[0] if failures else OSError(errno.EIO, self._describe(error))) from None

    def move(self, source: str, target: str) -> None:
        raise OSError(errno.EOPNOTSUPP, "A bucket cannot rename folders")

    def remove(self, path: str) -> None:
        self._delete([self._key(path)])

    def remove_tree(self, folder: str) -> None:
        with suppress(OSError):
            self._delete([*self._keys_under(folder), self._key(folder)])

    def remove_if(
        self, folder: str, marker: str, tombstone: str, is_meant: Callable[[bytes], bool]
    ) -> None:
        """The record is outside the folder, so that a slow publisher cannot bring it back."""
        record = f"{_REMOVED}/{folder}"
        if self.remains(folder, tombstone) is not None:
            # What has come since may be somebody's copy from a backup.
            self._delete(self._keys_under(folder, self._head(record)["last_modified"]))
        elif (data := self.read(f"{folder}/{marker}")) is not None and is_meant(data):
            self.put(record, b"", via="")
            self._delete(self._keys_under(folder))

    def remains(self, folder: str, tombstone: str) -> bytes | None:
        place = self.root / folder
        with suppress(PermissionError):  # It may be a copy, with only its own prefix readable.
            return (
                self._rooted(place.parent).read(f"{_REMOVED}/{place.name}") if place.name else None
            )
        return None

    def _rooted(self, root: Url) -> "BucketStorage":
        storage = copy.copy(self)
        storage.root = root
        return storage

    def _key(self, path: str) -> str:
        return (self.root / path).key

    def _head(self, path: str) -> Any:
        return self._request(lambda: self._store.head(self._key(path)))

    def _range(self, path: str, offset: int, length: int) -> memoryview:
        def fetch() -> Any:
            try:
                return self._store.get_range(self._key(path), start=offset, length=length)
            except exceptions.GenericError:
                if self.size(path) <= offset:
                    return b""
                raise

        return memoryview(self._request(fetch))

    def _keys_under(self, folder: str, until: datetime | None = None) -> list[str]:
        found = self._request(lambda: self._store.list(self._key(folder)).collect())
        return [each["path"] for each in found if not until or each["last_modified"] <= until]

    def _delete(self, keys: list[str]) -> None:
        def delete(key: str) -> None:
            with suppress(FileNotFoundError):
                self._request(lambda: self._store.delete(key))

        self.map(delete, keys)

    def _request(self, send: Callable[[], T], *, may_be_absent: bool = True) -> T:
        """An upload whose completion was sent twice is told that it does not exist."""
        for attempt in range(_TRIES):
            time.sleep(0.1 * attempt**2)
            try:
                return send()
            except _REFUSALS as error:
                raise PermissionError(errno.EACCES, self._describe(error)) from None
            except (FileNotFoundError, exceptions.NotFoundError) as error:
                failure: OSError = FileNotFoundError(errno.ENOENT, self._describe(error))
                if may_be_absent:
                    break
            except exceptions.BaseError as error:
                failure = OSError(errno.EIO, self._describe(error))
        raise failure

    def _describe(self, error: BaseException) -> str:
        text = str(error).partition("\n\nDebug source")[0]
        # Of a server's own answer only the code, since the rest may quote the request.
        code = re.search(r"<Code>(\w+)</Code>", text)
        first = _ANSWER.split(text)[0].strip().split("\n")[0]
        if "empty path segment" in first:
            first += ". Delete or rename that object, whose name has a doubled slash"
        return redacted(f"{first} {code[1] if code else ''}".strip(), self.settings)


@lru_cache(maxsize=16)
def _connect(scheme: str, bucket: str, settings: frozenset[tuple[str, str]]) -> Any:
    config: Any = dict(settings)
    options: Any = {
        "timeout": timedelta(seconds=float(config.pop(TIMEOUT, _REQUEST_SECONDS))),
        "allow_http": config.get("endpoint", "").startswith("http://"),
    }
    if scheme == "s3":
        config["unsigned_payload"] = True  # Or it would hash every byte with SHA-256.
    retries: Any = {"max_retries": 4, "backoff": {"max_backoff": timedelta(seconds=5)}}
    return from_url(
        f"{scheme}://{bucket}", config=config, client_options=options, retry_config=retries
    )


def _part_bytes(size: int) -> int:
    return max(_PART_BYTES, -(-size // _MOST_PARTS))

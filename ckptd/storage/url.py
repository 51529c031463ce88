"""Places in buckets, with as much of Path's interface as ckptd needs."""

import os
import re
from pathlib import Path, PurePosixPath

from ckptd.errors import CheckpointError

SCHEMES = ("s3", "gs", "az")
# One slash too, since that is what Path makes of a URL.
_URL = re.compile(r"([a-zA-Z][a-zA-Z0-9+]+)://?([^/]*)(.*)", re.DOTALL)


class Url:
    def __init__(self, scheme: str, bucket: str, key: PurePosixPath) -> None:
        self.scheme, self.bucket, self._key = scheme, bucket, key
        self.name, self.stem, self.suffix, self.parts = key.name, key.stem, key.suffix, key.parts

    @property
    def key(self) -> str:
        return "/".join(self.parts)

    @property
    def parent(self) -> "Url":
        return Url(self.scheme, self.bucket, self._key.parent)

    def __truediv__(self, path: str) -> "Url":
        return Url(self.scheme, self.bucket, self._key / path)

    def __fspath__(self) -> str:
        return f"{self.scheme}://{self.bucket}/{self.key}".rstrip("/")

    __str__ = __fspath__

    def __repr__(self) -> str:
        return f"Url({str(self)!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Url) and str(self) == str(other)

    def __hash__(self) -> int:
        return hash(str(self))

    def resolve(self) -> "Url":
        return self

    def is_symlink(self) -> bool:
        return False


Place = Path | Url


def is_key(text: str) -> bool:
    """A ? would pass for the start of a signature, and some stores turn backslashes round."""
    return text.isprintable() and not {"?", "\\"} & set(text)


def to_place(path: str | os.PathLike[str]) -> Place:
    if not (found := _URL.fullmatch(os.fspath(path))):
        return Path(path).expanduser().absolute()
    scheme, bucket, key = found[1].lower(), found[2], PurePosixPath(found[3].lstrip("/"))
    # Neither message shows the URL, which may hold a secret.
    if scheme not in SCHEMES:
        raise CheckpointError(
            f"ckptd cannot use a {scheme}:// URL. Pass a folder, or an s3://, gs:// or az:// URL."
        )
    if not re.fullmatch(r"[\w.-]+", bucket, re.ASCII) or ".." in key.parts or not is_key(str(key)):
        raise CheckpointError(
            f"A URL must be {scheme}://BUCKET/PREFIX and no more, without ?, .. or a backslash. "
            "Put credentials and the endpoint in the environment."
        )
    return Url(scheme, bucket, key)

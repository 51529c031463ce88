"""torch_checkpointing's local storage, with the fsync that it lacks."""

import os
from pathlib import Path
from typing import Any

from torch_checkpointing.storage.filesystem import (
    LocalFileSystemStorage,
    LocalFileSystemStorageConfig,
    WriteStream,
)


class DurableStream(WriteStream):
    def close(self) -> None:
        if self._file:
            self._file.flush()
            os.fsync(self._file.fileno())
        super().close()


class DurableStorage(LocalFileSystemStorage):
    def stream_write(self, path: Path) -> DurableStream:
        return DurableStream(path, "wb", self._use_direct_io)

    def write(self, path: Path, data: Any) -> None:
        with self.stream_write(path) as stream:
            stream.write(data)


class DurableStorageConfig(LocalFileSystemStorageConfig):
    def create_storage(self) -> DurableStorage:
        return DurableStorage(config=self)

"""Which daemon a Client gets here, and what that means for a save."""

import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ckptd import __version__, launch
from ckptd.errors import CheckpointError, encodable
from ckptd.storage import Place
from ckptd_cli.doctor.findings import Finding, describe, failed, ok, warning
from ckptd_cli.inspection import NO_ANSWER, ask_status

_POLL_SECONDS = 0.05


class Daemon:
    def __init__(self, named: Path | None, timeout: float) -> None:
        self._named = named
        self._timeout = timeout
        # Set once a daemon has answered there.
        self._socket: Path | None = None

    def check(self) -> Iterator[Finding]:
        if self._named:
            path, name = self._named, f"The named daemon at {self._named}"
            meaning = "A save that was handed over commits for as long as that daemon lives."
        elif standing := next(launch.usable_standing_sockets(), None):
            path, name = standing, f"The standing daemon at {standing}"
            meaning = "A save that was handed over survives its job, unless the job started it."
        else:
            launch.connect(None).close()
            path, name = launch.private_socket(), "A private daemon"
            meaning = (
                "A save that was handed over survives a killed trainer, but not the end of a Slurm "
                "step or of a container. For that, run a standing daemon or a sidecar."
            )
        try:
            version = ask_status(path, self._timeout).version
        except NO_ANSWER as error:
            yield failed(
                f"{name} does not answer: {describe(error)}",
                f"Start or restart it, with `ckptd --socket {path}` or through its service. With "
                "neither --socket nor CKPTD_SOCKET, a Client finds or starts a daemon by itself.",
            )
            return
        self._socket = path
        if version == __version__:
            yield ok(f"{name}, version {version}. {meaning}")
        else:
            yield warning(
                f"{name} is version {version}, and the client is {__version__}. {meaning}",
                "Restart the daemon from the same installation as the trainer.",
            )

    def wait_until_done_with(self, folder: Place) -> None:
        """Wait until no save is being written under `folder`. A failed one may still be."""
        deadline = time.monotonic() + self._timeout
        with suppress(*NO_ANSWER):  # A dead daemon writes nothing.
            while self._socket and any(
                root.startswith(encodable(folder))
                for root, *_ in ask_status(self._socket, self._timeout).saves
            ):
                if time.monotonic() > deadline:
                    raise CheckpointError(f"The daemon is still writing under {folder}.")
                time.sleep(_POLL_SECONDS)

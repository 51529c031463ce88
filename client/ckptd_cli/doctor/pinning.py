"""Whether host memory could be pinned. A save goes on without, and only logs a warning."""

import logging
from collections.abc import Iterator

from ckptd_cli.doctor.findings import Finding, ok, warning


class PinningLog(logging.Handler):
    """Takes over the logger `ckptd`. Its errors reach the report anyway, as exceptions."""

    def __init__(self) -> None:
        super().__init__()
        self._failures: list[str] = []
        logger = logging.getLogger("ckptd")
        logger.handlers, logger.propagate = [self], False

    def emit(self, record: logging.LogRecord) -> None:
        if (message := record.getMessage()).startswith("Could not pin"):
            self._failures.append(message)

    def check(self, saved_from_gpu: bool) -> Iterator[Finding]:
        """Report on the saves since the last call."""
        failures, self._failures = self._failures, []
        if failures:
            yield warning(
                failures[0],
                "Free host memory, and look for the driver's reason in dmesg. In a container, try "
                "`--ulimit memlock=-1`.",
            )
        elif saved_from_gpu:
            yield ok("Host memory was pinned.")

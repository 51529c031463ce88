"""One rank of hosts.py: resume, check what was loaded, and save. It reports in lines of JSON."""

import json
import signal
import sys
from typing import Any

import torch
import torch.distributed as dist

from ckptd_client import Client, SaveError, Sharded

ROWS, COLUMNS = 12 * 512, 8192
TIMEOUT_SECONDS = 15


def rows_at(step: int, first: int, count: int) -> torch.Tensor:
    positions = torch.arange(first * COLUMNS, (first + count) * COLUMNS, dtype=torch.int32)
    return positions.view(count, COLUMNS) + (step << 26)


def report(**facts: Any) -> None:
    print(json.dumps(facts), flush=True)


def main() -> None:
    dist.init_process_group("gloo")
    count = ROWS // dist.get_world_size()
    first = count * dist.get_rank()
    rows = rows_at(0, first, count)
    state = {"model": {"weight": Sharded((ROWS, COLUMNS), [((first, 0), rows)])}}
    client = Client(sys.argv[1], timeout=TIMEOUT_SECONDS)
    step = loaded.step if (loaded := client.resume(state)) else 0
    report(resumed=step, exact=torch.equal(rows, rows_at(step, first, count)))
    for later in range(step + 1, step + 1 + int(sys.argv[2])):
        rows.copy_(rows_at(later, first, count))
        try:
            report(saved=client.save_async(later, state).result().step)
        except SaveError as error:
            report(failed=later, reason=str(error))
    signal.pause()  # Every launch ends by being killed.


if __name__ == "__main__":
    main()

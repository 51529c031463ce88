"""The proof that all ranks share the root: one save, its commit, and a load across ranks."""

from collections.abc import Iterator

import torch

from ckptd_cli.doctor.clients import Clients
from ckptd_cli.doctor.findings import Finding, failed, ok
from ckptd_client import Sharded

_ROW_LENGTH = 1 << 16


def check_round_trip(clients: Clients) -> Iterator[Finding]:
    rank, size = clients.world.rank, clients.world.size
    # Half the world away, and so on another node if there are several.
    other = (rank + size // 2) % size
    loaded = torch.zeros_like(_row(other))

    def state(row: int, tensor: torch.Tensor) -> dict[str, Sharded]:
        return {"rows": Sharded((size, _ROW_LENGTH), [((row, 0), tensor)])}

    with clients.open("round-trip") as client:
        client.ranks.each(lambda: clients.wait(client.save_async(1, state(rank, _row(rank)))))
        client.load(state(other, loaded))
    if not torch.equal(loaded, _row(other)):
        yield failed(
            "What was loaded differs from what was saved.",
            "Do not train with this setup, and report it to ckptd's maintainers.",
        )
    elif size > 1:
        yield ok("All ranks committed one checkpoint, and each loaded what another had saved.")
    else:
        yield ok("A checkpoint was saved, committed and loaded. To test all nodes, use torchrun.")


def _row(rank: int) -> torch.Tensor:
    return torch.arange(rank * _ROW_LENGTH, (rank + 1) * _ROW_LENGTH).unsqueeze(0)

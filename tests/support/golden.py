"""The state in tests/golden, and how to write it when the format gets a new version:

cd tests && CKPTD_SOCKET= python -m support.golden golden/NEW
"""

import sys
from collections import Counter

import torch
from torch import nn

from ckptd_client import Client, PerRank, Replicated, Sharded
from support.worlds import run_ranks

ROWS = torch.arange(10, dtype=torch.int16).view(5, 2)
VALUES = {"milestones": Counter([2, 5]), 1: (None, 2**70, b"\0", "é"), "empty": []}


def model_and_optimizer(fill):
    model = nn.ModuleDict({"embed": nn.Embedding(3, 2), "head": nn.Linear(2, 3, bias=False)})
    model["head"].weight = model["embed"].weight
    model["embed"].weight.data = torch.arange(6.0).view(3, 2) * fill
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5 * fill, momentum=0.5)
    if fill:
        optimizer.state[model["embed"].weight]["momentum_buffer"] = torch.ones(3, 2).bfloat16()
    return {"model": model, "optimizer": optimizer}


def write(rank, root):
    state = {name: Replicated(item) for name, item in model_and_optimizer(1).items()}
    state["rows"] = Sharded((5, 2), [((3 * rank, 0), ROWS[3 * rank : 3 * rank + 3])])
    state.update(
        values=VALUES, cursor=PerRank(rank), own=torch.tensor(rank + 0.5j, dtype=torch.complex128)
    )
    with Client(root) as client:
        metrics = {"loss": 0.25, "diverged": float("inf")}
        client.save_async(7, state, metrics=metrics, files={"notes/hello.txt": b"hello\n"})


if __name__ == "__main__":
    run_ranks(2, write, sys.argv[1])

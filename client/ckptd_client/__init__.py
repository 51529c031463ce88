"""Asynchronous checkpoints for PyTorch. Start with `Client`."""

from ckptd.catalog.listing import Checkpoint, checkpoints, follow
from ckptd.errors import CheckpointError, CorruptError, MismatchError, NotFoundError, SaveError
from ckptd.format.retention import Best
from ckptd_client.client import Client
from ckptd_client.conversion.average import average
from ckptd_client.conversion.convert import convert
from ckptd_client.conversion.diff import Diff, diff
from ckptd_client.loading.load import load
from ckptd_client.loading.read import read
from ckptd_client.loading.report import LoadReport
from ckptd_client.preemption import Preemption
from ckptd_client.saving.save import Save
from ckptd_client.staging.steps import fence
from ckptd_client.state.adapter import Adapter
from ckptd_client.state.codecs import register_codec
from ckptd_client.state.declarations import PerRank, Replicated, Sharded
from ckptd_client.state.rng import RNG

__all__ = [
    "RNG",
    "Adapter",
    "Best",
    "Checkpoint",
    "CheckpointError",
    "Client",
    "CorruptError",
    "Diff",
    "LoadReport",
    "MismatchError",
    "NotFoundError",
    "PerRank",
    "Preemption",
    "Replicated",
    "Save",
    "SaveError",
    "Sharded",
    "average",
    "checkpoints",
    "convert",
    "diff",
    "fence",
    "follow",
    "load",
    "read",
    "register_codec",
]

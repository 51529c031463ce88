"""The real commit code on real files, with every system call that changes them under our control.

`Disk` knows what has been synced, and so what a crash or a power loss would leave at any instant.
`interleave` runs several processes' worth of code one call at a time, in a seeded order.
"""

import os
import random
import shutil
import stat
import threading
from pathlib import Path

from ckptd import linux
from ckptd.catalog.commit import SaveFolder
from ckptd.catalog.listing import entries
from ckptd.catalog.reader import Reader
from ckptd.catalog.source import Blocks
from ckptd.catalog.watch import Watch
from ckptd.format import tree
from ckptd.format.checksums import sums_of
from ckptd.format.geometry import Box
from ckptd.format.image import lay_out
from ckptd.format.index import Index, Piece, Request, Shard
from ckptd.format.names import SaveId, shard_path
from ckptd.format.retention import Policy
from ckptd.storage import open_storage

RANKS = 2
CALLS = ("mkdir", "rename", "link", "unlink", "rmdir", "pwritev", "ftruncate", "fsync", "listdir")


def hand_over(root, save_id, rank, name=None, overwrite=False):
    """What a daemon does for one rank, whose four bytes say which save and rank they are from."""
    save = SaveFolder(open_storage(root), save_id)
    step = 10 * save_id.run + save_id.counter
    name = name or f"step-{step}"
    if not save.begin(rank, 60, name):
        return
    piece = Piece(("w",), "uint8", (4 * RANKS,), "shard", (4 * rank,), (4,), 0)
    header = lay_out([piece], ["w"])
    image = memoryview((header + bytes([*save_id, rank, 1])).ljust(2 * len(header), b"\0"))
    shard = Shard(shard_path("tensors", rank, 0), len(header) + 4, len(header), 4096, [piece])
    shard.sums = sums_of(image, shard.blocks())
    request = Request(step, name, overwrite, {}, 0.0)
    items = {"": tree.encode_tree([tree.DICT, ["w"], [[tree.TENSOR]]])}
    try:
        save.write_shard(shard.path, image, shard.size, lambda: None)
        save.vote(Index(save_id, save_id.run, rank, RANKS, request, items, [shard], [], {}, {}))
    except OSError as error:
        save.abort(str(error), rank)


def see_through(root, save_id, policy=None, leads=True):
    """Poll until the save ends. The clock races, so that a follower soon takes over."""
    ticks = iter(range(10_000))
    save = SaveFolder(open_storage(root), save_id)
    watch = Watch(save, RANKS, policy or Policy(), leads=leads, clock=lambda: next(ticks) / 2)
    while (ending := watch.poll()) is None:
        pass
    return ending


def commit(root, save_id, policy=None, **options):
    for rank in range(RANKS):
        hand_over(root, save_id, rank, **options)
    return see_through(root, save_id, policy)


def whole_saves(root):
    """The id of each checkpoint that is visible, having checked that every byte of it is right."""
    found = entries(open_storage(root))
    for entry in found:
        reader = Reader(entry)
        stored = reader.tensor(("w",))
        overlaps = reader.overlaps(stored, Box.whole(stored.shape))
        assert len(overlaps) == RANKS
        for rank, (source, _) in enumerate(overlaps):
            blocks, buffer = Blocks.covering(source, 0, 4), memoryview(bytearray(4096))
            reader.read([blocks], buffer, cached=True)
            assert buffer[:4] == bytes([*entry.id, rank, 1])
    return [SaveId(*entry.id) for entry in found]


def intercept(patch, around):
    """Run `around(name, arguments)`, a context manager, around each call. Not within itself."""
    inside = threading.local()

    def wrap(name, real):
        def call(*args, **options):
            if getattr(inside, "is_set", False):
                return real(*args, **options)
            inside.is_set = True
            try:
                with around(name, args):
                    return real(*args, **options)
            finally:
                inside.is_set = False

        return call

    for name in CALLS:
        patch.setattr(os, name, wrap(name, getattr(os, name)))


class Disk:
    def __init__(self, root):
        self._root = root
        self._files, self._folders, self._parents = {}, {}, {}
        # Held open, so that no inode number is used twice.
        self._handles = []

    def note_sync(self, fd):
        path = Path(f"/proc/self/fd/{fd}")
        number = self._hold(path)
        if not path.is_dir():
            self._files[number] = path.read_bytes()
            return
        children = {child.name: (self._hold(child), child.is_dir()) for child in path.iterdir()}
        self._folders[number] = children
        # A folder's rename is atomic: it is where it was last synced to be, and nowhere else.
        self._parents.update({child: number for child, _ in children.values()})

    def after_crash(self, target):
        shutil.copytree(self._root, target)

    def after_power_loss(self, target, number=None):
        """All that was not synced is gone."""
        number = number or self._root.stat().st_ino
        target.mkdir()
        for name, (child, is_folder) in self._folders.get(number, {}).items():
            if not is_folder:
                (target / name).write_bytes(self._files.get(child, b""))
            elif self._parents[child] == number:
                self.after_power_loss(target / name, child)

    def after_power_loss_with_names(self, target):
        """The journal kept every name, but files hold only what was synced."""

        def synced(source, copy):
            Path(copy).write_bytes(self._files.get(os.stat(source).st_ino, b""))

        shutil.copytree(self._root, target, copy_function=synced)

    def close(self):
        for handle in self._handles:
            os.close(handle)

    def _hold(self, path):
        self._handles.append(os.open(path, linux.O_PATH))
        status = os.fstat(self._handles[-1])
        if status.st_ino in self._parents or (
            stat.S_ISDIR(status.st_mode) and status.st_ino in self._folders
        ):
            os.close(self._handles.pop())
        return status.st_ino


class Interleaving:
    """Only one actor runs at a time, and at each call to storage the seed picks which goes on."""

    def __init__(self, seed):
        self.seed = seed
        self._random = random.Random(seed)
        # Long stretches of one actor find other faults than fine shuffles do.
        self._switching = self._random.choice([0.02, 0.1, 0.5])
        self._turns = {}

    def run(self, actors):
        results, errors = {}, []

        def act(name):
            self._turns[name].acquire()
            try:
                results[name] = actors[name]()
            except BaseException as error:
                errors.append(error)
            del self._turns[name]
            self._pass_on()

        self._turns = {name: threading.Semaphore(0) for name in actors}
        threads = [threading.Thread(target=act, args=(n,), name=n, daemon=True) for n in actors]
        for thread in threads:
            thread.start()
        self._pass_on()
        for thread in threads:
            thread.join()
        if errors:
            raise errors[0]
        return results

    def maybe_switch(self):
        turn = self._turns.get(threading.current_thread().name)
        if turn and self._random.random() < self._switching:
            self._pass_on()
            turn.acquire()

    def _pass_on(self):
        if self._turns:
            self._turns[self._random.choice(sorted(self._turns))].release()

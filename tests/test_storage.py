"""What every back end must do alike."""

import mmap
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from ckptd.errors import CorruptError
from ckptd.storage import open_storage

MB = 1 << 20


@pytest.fixture(params=["folder", "bucket"])
def storage(request, root, bucket):
    found = open_storage(root if request.param == "folder" else bucket)
    for folder in ("a", "b/c"):
        found.make_folder(folder)
    return found


def image_of(size):
    pages = memoryview(mmap.mmap(-1, size + -size % 4096))
    pages[:] = os.urandom(len(pages))
    return pages


@pytest.mark.parametrize("name", ["plain", "a%2Fb é=+&#[x]*.json"])
def test_files_are_put_listed_read_and_removed(storage, name):
    assert (storage.read(f"a/{name}"), storage.names("nowhere")) == (None, [])
    for data in (b"first", b"", b"last one"):
        storage.put(f"a/{name}", data, via="")
        assert (storage.read(f"a/{name}"), storage.size(f"a/{name}")) == (data, len(data))
    storage.put("b/c/deep", b"x", via="")
    assert (storage.names("a"), sorted(storage.names(""))) == ([name], ["a", "b"])
    assert [storage.is_file(path) for path in (f"a/{name}", "a", "b/c")] == [True, False, False]
    assert [storage.read_tail(f"a/{name}", n) for n in (3, 99)] == [b"one", b"last one"]
    with storage.at("a").open(name) as file:
        assert (file.seek(-3, os.SEEK_END), file.read()) == (5, b"one")
    with pytest.raises(CorruptError, match="over the limit"):
        storage.read(f"a/{name}", limit=7)
    for _ in range(2):
        storage.remove(f"a/{name}")
    storage.remove_tree("b")
    assert (storage.read_tail(f"a/{name}", 1), storage.read("b/c/deep")) == (None, None)


def test_the_first_to_create_wins(storage):
    assert (
        storage.create("a/x", b"first", via="")
        == storage.create("a/x", b"next", via="")
        == b"first"
    )
    with ThreadPoolExecutor(4) as threads:
        found = set(threads.map(lambda n: storage.create("a/x", b"%d" % n, via=""), range(8)))
    assert found == {b"first"}


@pytest.mark.parametrize("size", [1, 40 * MB + 5])
def test_images_are_written_and_read_in_ranges(storage, size):
    pages, buffer = image_of(size), image_of(8192)
    storage.put_image("a/x", pages, size, via="", progress=lambda: None)
    storage.write_pages("a/y", (pages[at : at + MB] for at in range(0, size, MB)), size)
    assert storage.read("a/x") == storage.read("a/y") == pages[:size].tobytes()
    last = size - size % 4096
    assert storage.read_into("a/x", last, buffer, 8192, cached=False) == size - last
    assert buffer[: size - last] == pages[last:size]
    assert storage.read_into("a/x", last + 4096, buffer, 1, cached=True) == 0
    with pytest.raises(FileNotFoundError):
        storage.read_into("a/z", 0, buffer, 1, cached=True)


def test_a_stream_that_fails_raises_its_own_error(storage):
    def pages():
        yield image_of(4096)
        raise CorruptError("the source")

    with pytest.raises(CorruptError, match="the source"):
        storage.write_pages("a/x", pages(), 8192)


def test_a_copy_outlives_its_source_and_reads_through_whole(storage):
    image = image_of(20 * MB)
    storage.put_image("a/x", image, len(image) - 5, via="", progress=lambda: None)
    with pytest.raises(FileNotFoundError):
        storage.copy("a/none", "a/other", via="")
    storage.copy("a/x", "a/y", via="")
    storage.put("a/x", b"replaced", via="")
    assert b"".join(map(bytes, storage.read_through("a/y"))) == image[:-5]
    assert sorted(storage.names("a")) == ["x", "y"]


def test_a_folder_is_removed_only_if_it_is_the_one_meant(storage):
    for path in ("b/marker", "b/c/data"):
        storage.put(path, b"mine", via="")
    storage.remove_if("b", "marker", ".gone", lambda found: found == b"theirs")
    assert (storage.read("b/c/data"), storage.remains("b", ".gone")) == (b"mine", None)
    for _ in range(2):
        storage.remove_if("b", "marker", ".gone", lambda found: found == b"mine")
    assert storage.read("b/c/data") is storage.read("b/marker") is None

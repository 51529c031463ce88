"""Tensors and values come back with the type, structure and bits that they were saved with."""

import argparse
import collections
import dataclasses
import datetime
import decimal
import io
import pathlib
import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from ckptd_client import RNG, MismatchError, SaveError, load, read, register_codec
from ckptd_client.state import codecs
from support.dtypes import sample_of_every_dtype, strided_views
from support.states import assert_same, save


class Box:
    def __init__(self, contents):
        self.contents = contents

    def state_dict(self):
        return self.contents

    def load_state_dict(self, contents):
        self.contents = contents


VALUES = [
    *(None, True, -0.0, float("nan"), 2**64, -(2**200), 1j, "é\0\udc80", b"\0", bytearray(b"x")),
    *([], {}, (), [{"a": 1}, {"a": 2}], {1: "int", "1": "str", (1, 2): "tuple", None: 0, 0.5: 1}),
    *({"b", "a"}, frozenset([1]), range(1, 9, 2), slice(None, 3), [2**63, 1], [1, True, 1.0]),
    collections.OrderedDict(b=1, a=2),
    collections.Counter([2, 5, 5]),
    collections.defaultdict(list, a=[1]),
    collections.deque([1, 2], maxlen=5),
    argparse.Namespace(lr=0.1, out=pathlib.Path("runs/a")),
    *(
        datetime.datetime(2024, 2, 29, 1, tzinfo=datetime.UTC),
        datetime.timedelta(days=-1, seconds=1),
    ),
    *(decimal.Decimal("0.10"), torch.Size([1, 2]), torch.bfloat16, torch.device("cuda", 1)),
    *(torch.__version__, np.float32(0.1), np.float64(0.1), np.bool_(True), np.dtype(">i2")),
    *(np.arange(6).reshape(2, 3).T, np.array(["a", "bc"]), np.empty((0, 2)), np.array(3)),
    np.arange(100_000, dtype=np.uint32)[::-2],
    {1: torch.ones(1), "1": torch.zeros(1), "a.b": torch.ones(2), "a": {"b": torch.ones(3)}},
]


def test_values_round_trip_by_exact_type(root):
    save(root, {"box": Box(VALUES), **{str(n): value for n, value in enumerate(VALUES)}})
    state = {"box": Box([]), **dict.fromkeys(map(str, range(len(VALUES))))}
    load(root, state)
    assert_same(state.pop("box").contents, VALUES)
    assert_same(list(state.values()), VALUES)
    assert_same(read(root)["box"], VALUES)
    assert state[str(VALUES.index(collections.deque([1, 2])))].maxlen == 5


leaves = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()
tensors = st.lists(st.integers(-9, 9), max_size=3).map(torch.tensor)
nested = st.recursive(
    leaves | tensors,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.dictionaries(st.text() | st.integers() | st.tuples(st.booleans()), inner, max_size=3)
    ),
    max_leaves=12,
)


@given(nested)
def test_any_nesting_round_trips(tmp_path_factory, value):
    assert_same(read(save(tmp_path_factory.mktemp("nested"), {"x": value}))["x"], value)


def test_every_dtype_keeps_its_bits(root):
    save(root, sample_of_every_dtype(1))
    assert_same(read(root), sample_of_every_dtype(1))
    load(root, target := sample_of_every_dtype(2))
    assert_same(target, sample_of_every_dtype(1))


def test_views_keep_their_values_and_targets_their_strides(root):
    save(root, strided_views(1))
    assert_same(read(root), strided_views(1))
    target = strided_views(2)
    before = {name: (tensor.data_ptr(), tensor.stride()) for name, tensor in target.items()}
    load(root, target)
    assert_same(target, strided_views(1))
    assert {name: (t.data_ptr(), t.stride()) for name, t in target.items()} == before


def test_a_broadcast_target_takes_only_what_it_can_hold(root):
    save(root, {"x": torch.arange(6.0).view(2, 3)})
    with pytest.raises(MismatchError, match="broadcast view"):
        load(root, {"x": torch.zeros(3).expand(2, 3)})


def test_containers_are_refilled_in_place(root):
    save(root, {"progress": {"epoch": 3, "seen": [1, 2]}, "mixed": (torch.ones(1), 5)})
    seen, weight = [], torch.zeros(1)
    progress = {"seen": seen, "stale": 1}
    load(root, state := {"progress": progress, "mixed": (weight, 0)})
    assert state["progress"] is progress
    assert (progress, seen) == ({"epoch": 3, "seen": [1, 2]}, [1, 2])
    assert state["mixed"] == (weight, 5)
    assert weight.item() == 1


def test_an_object_gets_the_saved_shapes_and_its_aliases_do_not_merge(root):
    saved = {"grown": torch.ones(9), "a": torch.ones(2), "b": torch.full((2,), 2.0)}
    save(root, {"box": Box(saved)})
    zeros = torch.zeros(2)
    load(root, {"box": (box := Box({"grown": torch.zeros(1), "a": zeros, "b": zeros}))})
    assert_same(box.contents, saved)


def test_generators_are_restored_in_place(root):
    def generators(seed):
        return [
            torch.Generator().manual_seed(seed),
            np.random.default_rng(seed),
            random.Random(seed),
        ]

    def draw(each):
        return torch.rand(1, generator=each[0]).item(), each[1].random(), each[2].random()

    save(root, {"generators": generators(1)})
    load(root, {"generators": (fresh := generators(2))})
    assert draw(fresh) == draw(generators(1))


@dataclasses.dataclass
class Point:
    weights: torch.Tensor
    label: str


def test_a_codec_teaches_it_a_new_type(root, monkeypatch):
    state = {"point": Point(torch.ones(2), "a")}
    with pytest.raises(
        SaveError, match=r"point: .*no codec for test_values\.Point.*register_codec"
    ):
        save(root, state)
    with monkeypatch.context() as patch:
        patch.setitem(codecs.BY_TYPE, Point, codecs.Codec("", None, None))
        patch.setitem(codecs.BY_TAG, "codec:Point", None)
        register_codec(Point, vars, lambda fields: Point(**fields))
        save(root, state)
        assert_same(vars(read(root)["point"]), vars(state["point"]))
    with pytest.raises(MismatchError, match="needs the codec 'Point'"):
        read(root)


class Subclass(torch.Tensor):
    pass


def holding_itself():
    loop = []
    loop.append(loop)
    return loop


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: torch.ones(1).as_subclass(Subclass), "tensor subclass Subclass"),
        (lambda: torch.ones(2).to_sparse(), "sparse"),
        (lambda: torch.ones(2, device="meta"), "meta device"),
        (lambda: torch.quantize_per_tensor(torch.ones(2), 1, 0, torch.qint8), "qint8"),
        (lambda: nn.LazyLinear(2), "lazy"),
        (lambda: np.array([object()]), "not a plain dtype"),
        (lambda: collections.defaultdict(lambda: 1), "default_factory"),
        (lambda: {torch.ones(1): 1}, "tensors or modules for keys"),
        (lambda: [nn.Linear(1, 1), nn.Linear(1, 1)], "two entries named 'weight'"),
        (lambda: argparse.Namespace(model=nn.Linear(1, 1)), "never be filled"),
        (holding_itself, "holds itself"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_cannot_be_saved_right_is_refused_by_name(root, make, reason):
    with pytest.raises(SaveError, match=rf"Cannot save item\.entry.*{reason}"):
        save(root, {"item": {"entry": make()}})


class WithExtraState(nn.Module):
    def __init__(self, extra):
        super().__init__()
        self.extra = extra

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, extra):
        self.extra = extra


@pytest.mark.parametrize(
    "make",
    [
        lambda n: torch.full((n,), n % 7, dtype=torch.uint8),
        lambda n: io.BytesIO(bytes(n)),
        lambda n: None,
    ],
    ids=["tensor", "BytesIO", "None"],
)
def test_extra_state_reaches_its_setter_at_any_size(root, make):
    for size in (2000, 3000):
        save(root, {"model": nn.Sequential(WithExtraState(expected := make(size)))}, size)
        load(root, {"model": (model := nn.Sequential(WithExtraState(torch.zeros(4))))})
        if isinstance(expected, io.BytesIO):
            assert model[0].extra.getvalue() == expected.getvalue()
        else:
            assert_same(model[0].extra, expected)


def test_one_placeholder_in_two_places_does_not_merge_them(root):
    save(root, {"losses": {"train": [1], "val": [2]}})
    load(root, state := {"losses": dict.fromkeys(["train", "val"], [])})  # noqa: RUF024
    assert state == {"losses": {"train": [1], "val": [2]}}


class Mirrored(dict):
    def __setitem__(self, name, value):
        super().__setitem__(name, value)
        setattr(self, name, value)


def test_dicts_of_other_kinds_are_refilled_by_their_own_rules(root):
    register_codec(Mirrored, dict, Mirrored)
    save(root, {"config": Mirrored(lr=0.5), "seen": collections.defaultdict(list, a=[1])})
    load(root, state := {"config": Mirrored(), "seen": collections.defaultdict()})
    assert (state["config"].lr, state["seen"]["a"], state["seen"]["b"]) == (0.5, [1], [])


def test_rng_holds_the_generator_of_an_accelerator_other_than_cuda(root, monkeypatch):
    generator = torch.Generator()
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("xpu"))
    for name, function in {
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "get_rng_state": generator.get_state,
        "set_rng_state": generator.set_state,
    }.items():
        monkeypatch.setattr(torch.xpu, name, function)
    save(root, {"rng": RNG()})
    expected = torch.rand(3, generator=generator)
    load(root, {"rng": RNG()})
    assert_same(torch.rand(3, generator=generator), expected)

"""Loading a checkpoint that does not quite fit."""

from collections import OrderedDict

import pytest
import torch
from torch import nn

from ckptd_client import MismatchError, load
from support.states import assert_same, frozen, save
from support.worlds import run_ranks


def state_with(seed, **widths):
    torch.manual_seed(seed)
    model = nn.Sequential(OrderedDict({n: nn.Linear(2, w, bias=False) for n, w in widths.items()}))
    optimizer = torch.optim.Adam(model.parameters())
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    optimizer.step()
    return {"model": model, "optimizer": optimizer, "seed": seed}


@pytest.fixture
def saved(root):
    save(root, state := state_with(1, kept=2, dropped=2, resized=2))
    return state


def changed():
    return state_with(2, kept=2, added=2, resized=3)


def test_strict_fails_with_counts_and_examples_before_anything_changes(root, saved):
    state = changed()
    with pytest.raises(MismatchError) as raised:
        load(root, state)
    for text in (
        "2 missing",
        "'model.added.weight'",
        "2 unexpected",
        "(3, 2) here, and (2, 2) as saved",
    ):
        assert text in str(raised.value)
    assert_same(frozen(state), frozen(changed()))


def test_not_strict_loads_the_rest_and_reports(root, saved, caplog):
    state, before = changed(), changed()
    report = load(root, state, strict=False)
    for kind, name in [("missing", "added"), ("unexpected", "dropped"), ("mismatched", "resized")]:
        assert getattr(report, kind) == [f"model.{name}.weight", f"optimizer.state.{name}.weight"]
        assert f"model.{name}.weight" in caplog.text
    for name, source in [("kept", saved), ("added", before), ("resized", before)]:
        ours, theirs = (getattr(each["model"], name).weight for each in (state, source))
        assert_same(ours, theirs)
        assert_same(state["optimizer"].state[ours], source["optimizer"].state[theirs])
    assert state["seed"] == 1


def test_relaxing_the_model_does_not_relax_the_optimizer(root, saved):
    with pytest.raises(MismatchError, match="optimizer") as raised:
        load(root, changed(), strict={"model": False})
    assert "'model." not in str(raised.value)


@pytest.mark.parametrize(
    ("mode", "when_missing", "when_unexpected"),
    [
        ("assume_ok_unexpected", "raise", "pass"),
        ("raise_unexpected", "raise", "pass"),
        ("raise_all", "raise", "raise"),
        ("log_unexpected", "warn", "pass"),
        ("log_all", "warn", "warn"),
        ("return_unexpected", "pass", "pass"),
        ("return_all", "pass", "pass"),
        ("ignore_all", "pass", "pass"),
    ],
)
def test_megatrons_modes(root, saved, caplog, mode, when_missing, when_unexpected):
    def outcome(**widths):
        caplog.clear()
        try:
            load(root, state_with(2, **widths), strict=mode)
        except MismatchError:
            return "raise"
        return "warn" if caplog.text else "pass"

    assert outcome(kept=2, dropped=2, resized=2, added=2) == when_missing
    assert outcome(kept=2) == when_unexpected
    assert outcome(kept=2, dropped=2, resized=3) == "raise"


@pytest.mark.parametrize("strict", [False, "ignore_all"])
def test_a_load_that_matches_nothing_is_always_an_error(root, saved, strict):
    for state in ({"model": nn.Linear(2, 2)}, {"net": saved["model"]}):
        with pytest.raises(MismatchError, match="Nothing in"):
            load(root, state, strict=strict)


@pytest.mark.parametrize("strict", ["log", 1, {"model": "log"}, {"modle": False}], ids=str)
def test_a_mistyped_mode_is_refused(root, saved, strict):
    with pytest.raises(ValueError, match="strict"):
        load(root, saved, strict=strict)


def test_a_flat_state_dict_reports_dropped_tensors(root):
    save(
        root,
        {
            "a": torch.ones(1),
            "b": torch.ones(1),
            "g": torch.Generator(),
            "step": 3,
            "other": {"c": torch.ones(1)},
        },
    )
    assert load(root, {"a": torch.zeros(1)}, strict=False).unexpected == ["b"]
    assert load(root, {"step": 0}).unexpected == []


def test_rename_moves_weights_and_their_optimizer_state(root, saved):
    state = state_with(2, first=2, kept=2, dropped=2)
    names = {"model.kept.weight": "model.first.weight", "model.resized.weight": "model.kept.weight"}
    load(root, state, rename=lambda key: names.get(key, key))
    for ours, theirs in [("first", "kept"), ("kept", "resized"), ("dropped", "dropped")]:
        weight, source = (
            getattr(state["model"], ours).weight,
            getattr(saved["model"], theirs).weight,
        )
        assert_same(weight, source)
        assert_same(state["optimizer"].state[weight], saved["optimizer"].state[source])


def test_rename_crosses_items_and_nesting(root, saved):
    student = nn.ModuleDict({"body": state_with(2, kept=2)["model"]})
    report = load(
        root,
        {"student": student},
        strict=False,
        rename=lambda k: k.replace("model.", "student.body."),
    )
    assert_same(student["body"].kept.weight, saved["model"].kept.weight)
    assert report.unexpected == ["student.body.dropped.weight", "student.body.resized.weight"]
    with pytest.raises(MismatchError, match="its own string"):
        load(root, {"student": student}, rename=lambda _: "same")


def _one_rank_differs(rank, root):
    state = state_with(2, kept=2, dropped=2, resized=2 + rank)
    before = frozen(state)
    with pytest.raises(MismatchError, match=r"model\.resized\.weight"):
        load(root, state)
    assert_same(frozen(state), before)
    return load(root, {"model": state["model"][rank : rank + 1]}, strict=False)


def test_ranks_fail_together_and_a_key_is_unexpected_only_if_none_wants_it(root, saved):
    first, second = run_ranks(2, _one_rank_differs, root)
    assert first == second
    assert first.unexpected == ["model.resized.weight"]


def test_rename_reaches_list_elements_and_whole_values(root):
    save(root, {"list": [torch.zeros(1), torch.ones(1)], "a": {"x": 1}, "b": {"x": 2}})
    names = {"list.0": "list.1", "list.1": "list.0", "a": "b", "b": "a"}
    state = {"list": [torch.empty(1), torch.empty(1)], "a": {}, "b": {}}
    load(root, state, rename=names.__getitem__)
    assert state == {"list": [1, 0], "a": {"x": 2}, "b": {"x": 1}}
    with pytest.raises(MismatchError, match="rename moved its entries"):
        load(root, {"list": [], "a": {}}, rename=names.__getitem__)
    load(root, state := {"list": []}, rename=str)
    assert state == {"list": [0, 1]}

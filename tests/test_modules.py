"""Modules and optimizers: names, ties, dtypes, and state that a fresh object lacks."""

import shutil

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from ckptd_client import CheckpointError, MismatchError, SaveError, load, read
from support.states import assert_same, frozen, save, train, training_state
from support.worlds import run_ranks


def _wrapped(rank, root):
    def wrapped(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(
            nn.Linear(2, 2), nn.Linear(2, 2), nn.ModuleDict({"module": nn.Linear(2, 2)})
        )
        names = {name: p.detach().clone() for name, p in model.named_parameters()}
        model[0] = checkpoint_wrapper(model[0])
        model[1] = torch.compile(model[1], backend="eager")
        return torch.compile(nn.parallel.DistributedDataParallel(model), backend="eager"), names

    model, expected = wrapped(1)
    save(root, {"model": model})
    assert_same(dict(read(root)["model"]), expected)
    load(root, {"model": (fresh := wrapped(2)[0])})
    assert_same(fresh.state_dict(), model.state_dict())


def test_keys_are_those_of_the_unwrapped_model(root):
    run_ranks(2, _wrapped, root)


def test_fsdp1_is_refused(root):
    class FullyShardedDataParallel(nn.Module):
        """The real one needs a GPU."""

    with pytest.raises(SaveError, match="model: FSDP1"):
        save(root, {"model": nn.Sequential(FullyShardedDataParallel())})


def test_a_flat_state_dict_works_as_the_state(root):
    model, fresh = (training_state(seed)["model"] for seed in (1, 2))
    save(root, model.state_dict())
    load(root, fresh.state_dict())
    assert_same(fresh.state_dict(), model.state_dict())


def language_model(seed, tied):
    torch.manual_seed(seed)
    model = nn.ModuleDict({"embed": nn.Embedding(50, 400), "head": nn.Linear(400, 50, bias=False)})
    if tied:
        model["head"].weight = model["embed"].weight
    return model


@pytest.mark.parametrize("tied_target", [True, False])
def test_tied_weights_are_written_once_and_load_under_every_name(root, tied_target):
    model, fresh = language_model(1, True), language_model(2, tied_target)
    [shard] = save(root, {"model": model}).path.glob("model/*")
    assert shard.stat().st_size < 1.1 * model["embed"].weight.nbytes
    load(root, {"model": fresh})
    assert_same(fresh.state_dict(), model.state_dict())
    assert (fresh["head"].weight is fresh["embed"].weight) == tied_target
    saved = read(root)["model"]
    assert saved["head.weight"] is saved["embed.weight"]


def test_only_equal_tensors_load_into_a_tie(root):
    model, fresh = language_model(1, False), language_model(2, True)
    save(root, {"model": model})
    with pytest.raises(MismatchError, match=r"head\.weight': it is tied to model\.embed\.weight"):
        load(root, {"model": fresh})
    model["head"].weight.data.copy_(model["embed"].weight)
    save(root, {"model": model}, 2)
    load(root, {"model": fresh})
    assert_same(fresh.state_dict(), model.state_dict())


def test_a_module_sees_the_version_that_it_was_saved_with(root):
    class Versioned(nn.Linear):
        def _load_from_state_dict(self, state, prefix, metadata, *rest):
            self.saw = metadata["version"]
            super()._load_from_state_dict(state, prefix, metadata, *rest)

    for saved, current in [(1, 3), (2, 3)]:
        Versioned._version = saved
        save(root, {"model": nn.Sequential(Versioned(1, 1))}, saved)
        Versioned._version = current
        load(root, {"model": (model := nn.Sequential(Versioned(1, 1)))})
        assert model[0].saw == saved


def test_a_lazy_module_takes_its_shape_from_the_checkpoint(root):
    save(root, {"model": (model := nn.Linear(3, 2))})
    load(root, {"model": (lazy := nn.LazyLinear(2))})
    assert_same(lazy.state_dict(), model.state_dict())


def test_weights_load_without_the_optimizers_files(root):
    train(state := training_state())
    shutil.rmtree(save(root, state).path / "optimizer")
    fresh = training_state(seed=1)["model"]
    assert load(root, {"model": fresh}).unexpected == []
    assert_same(fresh.state_dict(), state["model"].state_dict())


OPTIMIZERS = {
    "Adam": torch.optim.Adam,
    "fused AdamW": lambda p: torch.optim.AdamW(p, fused=True),
    "tensor lr": lambda p: torch.optim.AdamW(p, lr=torch.tensor(0.01)),
    "SGD": lambda p: torch.optim.SGD(p, 0.1, momentum=0.9),
    "stateless SGD": torch.optim.SGD,
    "Adagrad": torch.optim.Adagrad,
    "Adafactor": torch.optim.Adafactor,
    "NAdam": torch.optim.NAdam,
    "ASGD": torch.optim.ASGD,
}


def with_optimizer(make, seed):
    state = training_state(seed)
    optimizer = make(state["model"].parameters())
    return {
        **state,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 2),
    }


@pytest.mark.parametrize("target", ["never stepped", "leftover gradients", "trained"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_next_step_is_bit_identical(root, name, target):
    state = with_optimizer(OPTIMIZERS[name], 1)
    train(state, 3)
    save(root, state)
    train(state, 2)
    expected = frozen(state)
    fresh = with_optimizer(OPTIMIZERS[name], 2)
    if target == "leftover gradients":
        fresh["model"](torch.ones(2, 8)).sum().backward()
    train(fresh, 5 * (target == "trained"))
    load(root, fresh)
    train(fresh, 2)
    assert_same(frozen(fresh), expected)


def test_saving_before_the_first_step_changes_nothing(root):
    train(twin := training_state())
    expected = frozen(twin)
    save(root, saver := training_state())
    train(saver)
    assert_same(frozen(saver), expected)
    train(resumed := training_state(seed=3), 2)
    load(root, resumed)
    train(resumed)
    assert_same(frozen(resumed), expected)


@pytest.mark.parametrize(
    ("weights", "moments"), [(torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16)]
)
def test_moments_keep_their_own_dtype(root, weights, moments):
    def state():
        model = nn.Linear(4, 4, dtype=weights)
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    saved, fresh = state(), state()
    own = {"exp_avg": torch.randn(4, 4).to(moments), "mode": "text", "past": [torch.randn(1)]}
    saved["optimizer"].state[saved["model"].weight] = {"step": torch.tensor(1.0), **own}
    save(root, saved)
    assert load(root, fresh).cast == []
    assert_same(frozen(fresh), frozen(saved))


def test_a_weight_is_cast_to_its_target_and_listed(root):
    save(root, {"model": (model := nn.Linear(4, 4))})
    fresh = nn.Linear(4, 4, dtype=torch.bfloat16)
    assert load(root, {"model": fresh}).cast == ["model.weight", "model.bias"]
    assert_same(fresh.weight, model.weight.bfloat16())
    with pytest.raises(MismatchError, match=r"does not convert to torch\.int8"):
        load(root, {"model": {"weight": torch.zeros(4, 4, dtype=torch.int8)}}, strict="ignore_all")


def test_optimizer_state_follows_names_not_positions(root):
    train(state := training_state())
    save(root, state)
    model = training_state(seed=1)["model"]
    groups = [{"params": [parameter]} for parameter in reversed(list(model.parameters()))]
    load(root, {"optimizer": (optimizer := torch.optim.AdamW(groups)), "model": model})
    for theirs, ours in zip(state["model"].parameters(), model.parameters(), strict=True):
        assert_same(optimizer.state[ours], state["optimizer"].state[theirs])


def test_without_its_module_an_optimizer_goes_by_position_and_shape(root):
    train(state := training_state())
    save(root, state)
    fresh = training_state(seed=1)
    load(root, {"optimizer": fresh["optimizer"]})
    assert_same(fresh["optimizer"].state_dict(), state["optimizer"].state_dict())
    backwards = torch.optim.AdamW(list(fresh["model"].parameters())[::-1])
    with pytest.raises(MismatchError, match="its parameter's shape is"):
        load(root, {"optimizer": backwards})


def test_one_optimizer_over_two_modules_with_the_same_keys(root):
    def state(seed):
        torch.manual_seed(seed)
        actor, critic = nn.Linear(2, 2), nn.Linear(2, 2)
        groups = [
            {"params": [*actor.parameters(), *critic.parameters()]},
            {"params": [], "lr": seed},
        ]
        optimizer = torch.optim.Adam(groups)
        critic(actor(torch.randn(2))).sum().backward()
        optimizer.step()
        return {"actor": actor, "critic": critic, "optimizer": optimizer}

    save(root, state(1))
    load(root, fresh := state(2))
    assert_same(frozen(fresh), frozen(state(1)))


def test_a_scheduler_and_a_scaler_survive_two_round_trips(root):
    def state(scale):
        return {**training_state(), "scaler": torch.amp.GradScaler("cpu", init_scale=scale)}

    current, rates = state(8.0), []
    for step in range(1, 7):
        train(current)
        save(root, current, step)
        load(root, current := state(2.0))
        rates.append(current["optimizer"].param_groups[0]["lr"])
    assert rates == pytest.approx([1e-2, 1e-3, 1e-3, 1e-3, 1e-4, 1e-4])
    assert current["scaler"].get_scale() == 8.0


def _factored_moments(rank, root):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(nn.Linear(6, 4), mesh=init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.Adafactor(model.parameters())
    load(root, {"model": model, "optimizer": optimizer})
    state = optimizer.state[model.weight]
    assert [tuple(state[name].to_local().shape) for name in ("row_var", "col_var")] == [
        (2, 1),
        (1, 6),
    ]
    return {name: state[name].full_tensor() for name in ("row_var", "col_var")}


def test_factored_moments_are_sharded_like_their_parameter(root):
    model = nn.Linear(6, 4)
    optimizer = torch.optim.Adafactor(model.parameters())
    model(torch.randn(6)).square().sum().backward()
    optimizer.step()
    save(root, {"model": model, "optimizer": optimizer})
    for name, found in run_ranks(2, _factored_moments, root)[0].items():
        assert_same(found, optimizer.state[model.weight][name])


def test_a_scheduler_does_not_load_over_reordered_groups(root):
    def state(order):
        model = nn.Linear(2, 2)
        groups = [{"params": [model.weight], "lr": 1.0}, {"params": [model.bias], "lr": 0.001}]
        optimizer = torch.optim.SGD(groups[::order])
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1)
        return {"scheduler": scheduler, "model": model, "optimizer": optimizer}

    save(root, state(1))
    assert load(root, state(1), strict=False).mismatched == []
    assert load(root, state(-1), strict=False).mismatched == ["scheduler"]


def test_a_tensor_rate_is_filled_in_place_and_stays_shared(root):
    def state(rate):
        model = nn.Linear(2, 2)
        groups = [{"params": [parameter]} for parameter in model.parameters()]
        return {"model": model, "optimizer": torch.optim.AdamW(groups, lr=rate)}

    save(root, state(torch.tensor(0.5)))
    load(root, fresh := state(rate := torch.tensor(0.1)))
    assert rate.item() == 0.5
    assert all(group["lr"] is rate for group in fresh["optimizer"].param_groups)


def _zero_by_position(rank, root):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def optimizer(is_zero, is_trained):
        parameters = [nn.Parameter(torch.zeros(3)) for _ in range(4)]
        made = torch.optim.Adam(parameters)
        made = ZeroRedundancyOptimizer(parameters, torch.optim.Adam) if is_zero else made
        for number, parameter in enumerate(parameters * is_trained):
            parameter.grad = torch.full((3,), 10.0 * number)
        made.step()
        return made, parameters

    for step, (saved_zero, loaded_zero) in enumerate([(False, True), (True, False), (True, True)]):
        save(root, {"optimizer": optimizer(saved_zero, True)[0]}, step)
        fresh, parameters = optimizer(loaded_zero, False)
        load(root, {"optimizer": fresh})
        state = getattr(fresh, "optim", fresh).state
        found = {
            n: round(state[p]["exp_avg"][0].item()) for n, p in enumerate(parameters) if p in state
        }
        assert len(found) == (2 if loaded_zero else 4)
        assert list(found) == list(found.values())


def test_positions_under_zero_are_those_of_the_whole_optimizer(root):
    run_ranks(2, _zero_by_position, root)


def test_another_class_earns_a_warning_and_its_failure_names_the_key(root, caplog):
    train(state := with_optimizer(OPTIMIZERS["SGD"], 1))
    save(root, state)
    with pytest.raises(CheckpointError, match=r"optimizer did not accept .* partly loaded"):
        load(root, with_optimizer(OPTIMIZERS["Adam"], 1))
    assert "'optimizer' was saved from SGD, and is loaded into Adam" in caplog.text


def test_integers_may_widen_but_never_wrap(root):
    save(root, {name: torch.tensor(300, dtype=torch.int32) for name in "abc"})
    dtypes = {"a": torch.int64, "b": torch.int8, "c": torch.float16}
    report = load(root, {n: torch.zeros((), dtype=d) for n, d in dtypes.items()}, strict=False)
    assert (report.cast, report.mismatched) == (["a"], ["b", "c"])


def test_wide_moments_of_narrow_weights_load_in_place_with_no_copy(root):
    def run(moment):
        model = nn.Linear(100, 100, bias=False).bfloat16()
        optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
        optimizer.state[model.weight]["momentum_buffer"] = moment
        return {"model": model, "optimizer": optimizer}

    save(root, run(saved := torch.randn(100, 100)))
    state, narrowed = run(live := torch.zeros(100, 100)), []

    class Casts(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if function is torch.Tensor.to and result.dtype == torch.bfloat16:
                narrowed.append(result.numel())
            return result

    with Casts():
        load(root, state)
    assert state["optimizer"].state[state["model"].weight]["momentum_buffer"] is live
    assert (torch.equal(live, saved), sum(narrowed)) == (True, 0)

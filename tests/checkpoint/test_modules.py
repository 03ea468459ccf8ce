"""Whatever a PyTorch program saves, it resumes, or is told by name why not."""

import warnings

import pytest
import torch
from torch import nn
from torch.optim import SGD, AdamW

from hpcload import CheckpointError, Run, check_replicas
from hpcload.torch import DistributedOptimizer

pytestmark = pytest.mark.mpi
X = torch.arange(12.0).view(4, 3) / 9


def build():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 2))


def train(world, folder, model, inner, steps, before=lambda step, opt: None, x=X):
    opt = DistributedOptimizer(world, model, inner)
    with Run(world, folder, state={"model": model, "opt": opt}, progress=False) as run:
        while run.global_step < steps:
            before(run.global_step, opt)
            opt.zero_grad()
            if len(x):
                opt.backward(model(x).square().mean(), len(x))
            opt.step()
            run.step()
    return model.state_dict()


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("again", [False, True])
def test_a_group_that_was_added_comes_back(world, folder, again):
    def go(name, steps):
        model, added = build(), []
        model[0].requires_grad_(False)

        def add(step, opt):
            if step == 4 or (again and step > 4 and not added):
                added.append(model[0].requires_grad_(True))
                opt.add_param_group({"params": model[0].parameters(), "lr": 0.05})

        return train(world, folder / name, model, AdamW(model[1:].parameters()), steps, add)

    go("cut", 6)
    torch.testing.assert_close(go("cut", 9), go("whole", 9), rtol=0, atol=0)


@pytest.mark.parametrize("lasting", [False, True])
def test_a_layer_that_comes_back_frozen_is_named(world, folder, lasting):
    with warnings.catch_warnings(record=True, action="always") as caught:
        for steps in 6, 9:
            model = build()
            model[0].requires_grad_(False)

            def thaw(step, opt, model=model):
                if step == 4 or (lasting and step > 4):
                    model[0].requires_grad_(True)

            train(world, folder, model, SGD(model.parameters()), steps, thaw)
    named = ["requires_grad of model/0.weight" in str(each.message) for each in caught]
    assert named == [True] * (world.rank == 0 and not lasting)


@pytest.mark.parametrize(
    "wrap",
    [lambda m: torch.compile(m, backend="eager"), lambda m: nn.ModuleDict({"module": m})],
    ids=["compile", "ddp"],
)
def test_wrappers_can_be_switched_on_and_off(world, folder, wrap):
    for k, wrapped in enumerate([True, False, True]):
        model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
        held = wrap(model) if wrapped else model
        with Run(world, folder, state={"model": held, "opt": AdamW(held.parameters())}):
            assert model[1].num_batches_tracked == k
            model(X)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda m: AdamW(m[2].parameters(), fused=True), "'opt/param_groups/0/0' was 'model/0.w"),
        (lambda m: AdamW(m[1].parameters(), fused=True), "was 'model/0.weight'"),
        (lambda m: AdamW([m[0].bias, m[0].weight], fused=True), "was 'model/0.weight'"),
        (lambda m: SGD(m[0].parameters()), "'opt' is SGD, but was saved by AdamW"),
        (lambda m: torch.optim.Adamax(m[0].parameters()), "is Adamax, but was saved by AdamW"),
    ],
)
def test_another_optimizer_is_refused_with_the_key(world, folder, make, cause):
    train(world, folder, model := build(), AdamW(model[0].parameters(), fused=True), 2)
    with pytest.raises(CheckpointError, match=cause):
        train(world, folder, model := build(), make(model), 4)


def test_a_group_that_the_program_has_dropped_is_refused(world, folder):
    model = build()
    train(world, folder, model, SGD([{"params": layer.parameters()} for layer in model]), 1)
    with pytest.raises(CheckpointError, match="'opt/param_groups/1' is only in the checkpoint"):
        train(world, folder, model := build(), SGD(model[0].parameters()), 2)


def test_a_related_optimizer_resumes_with_a_warning(world, folder):
    train(world, folder, model := build(), AdamW(model.parameters()), 1)
    with warnings.catch_warnings(record=True, action="always") as caught:
        train(world, folder, model := build(), torch.optim.Adam(model.parameters()), 2)
    told = ["options that AdamW saved" in str(each.message) for each in caught]
    assert told == [True] * (world.rank == 0)


def test_state_of_another_shape_is_refused_without_names(world, folder):
    small, large = (AdamW(nn.Linear(3, k).parameters(), fused=True) for k in (2, 99))
    with Run(world, folder, state={"opt": small}):
        sum(p.sum() for p in small.param_groups[0]["params"]).backward()
        small.step()
    with pytest.raises(CheckpointError, match=r"'opt/state/0/exp_avg' has shape \(2, 3\)"):
        Run(world, folder, state={"opt": large}).__enter__()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
def test_a_model_with_observers_trains_and_resumes(world, folder):
    from torch.ao import quantization

    def go(name, steps):
        model = build()
        model.qconfig = quantization.get_default_qat_qconfig("fbgemm")
        quantization.prepare_qat(model, inplace=True)
        x = X[: 0 if 0 < world.rank == world.size - 1 else 4]
        found = train(world, folder / name, model, SGD(model.parameters(), 0.1), steps, x=x)
        assert check_replicas(world, model) == []
        return found

    go("cut", 2)
    torch.testing.assert_close(go("cut", 4), go("whole", 4), rtol=0, atol=0)


def test_a_module_that_loads_itself_still_sees_its_old_values(world, folder):
    class Watching(nn.Linear):
        def _load_from_state_dict(self, *args):
            self.before = self.bias.item()
            super()._load_from_state_dict(*args)

    class Extra(nn.Module):
        def get_extra_state(self):
            return self.order

        def set_extra_state(self, order):
            self.before, self.order = self.order.item(), order

    for value in 1, 2:
        model = nn.Sequential(Watching(1, 1), Extra())
        model[1].order = nn.init.constant_(model[0].bias, value).detach().clone()
        with Run(world, folder, state={"model": model}):
            pass
    assert [model[0].before, model[1].before, model[0].bias, model[1].order] == [2, 2, 1, 1]


@pytest.mark.parametrize("lasting", [False, True])
def test_a_layer_that_leaves_eval_mode_on_a_resume_is_named(world, folder, lasting):
    with warnings.catch_warnings(record=True, action="always") as caught:
        for steps in 3, 5:
            model = build()

            def fix(step, opt, model=model):
                if step == 1 or (lasting and step > 1):
                    model[1].eval()

            train(world, folder, model, SGD(model.parameters()), steps, fix)
    named = ["model/1 was in eval mode" in str(each.message) for each in caught]
    assert named == [True] * (world.rank == 0 and not lasting)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_save_after_an_evaluation_does_not_resume_in_eval_mode(world, folder):
    for _ in range(2):
        with Run(world, folder, state={"model": (model := build())}, progress=False) as run:
            run.step()
            assert all(layer.training for layer in model.modules())
            model.eval()

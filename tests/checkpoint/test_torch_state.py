"""Whatever a PyTorch program saves, it resumes, or is told by name why not."""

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


def train(world, folder, model, inner, steps, before=lambda step, opt: None, x=X, shard=False):
    opt = DistributedOptimizer(world, model, inner, shard=shard)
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


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("shard", [False, True])
def test_freezing_thawing_and_modes_come_back(world, folder, shard):
    def go(name, steps):
        model = build().append(nn.BatchNorm1d(2))
        model[0].requires_grad_(False)

        def switch(step, opt):
            if step == 2:
                model[0].requires_grad_(True)
                model[3].requires_grad_(False).eval()

        inner = SGD(model.parameters(), 0.1, momentum=0.5)
        return train(world, folder / name, model, inner, steps, switch, shard=shard)

    go("cut", 4)
    torch.testing.assert_close(go("cut", 7), go("whole", 7), rtol=0, atol=0)


def test_a_program_that_begins_with_other_flags_keeps_them(world, folder):
    model = build()
    train(world, folder, model, SGD(model.parameters()), 1, lambda *_: model[2].eval())
    model = build()
    model[0].requires_grad_(False).eval()
    train(world, folder, model, SGD(model.parameters()), 2)
    assert [layer.weight.requires_grad for layer in model] == [False, True, True]
    assert [layer.training for layer in model] == [False, True, False]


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
        (lambda m: torch.optim.Adam(m[0].parameters()), "is Adam, but was saved by AdamW"),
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


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_save_after_an_evaluation_does_not_resume_in_eval_mode(world, folder):
    for _ in range(2):
        with Run(world, folder, state={"model": (model := build())}, progress=False) as run:
            run.step()
            assert all(layer.training for layer in model.modules())
            model.eval()


def test_a_module_with_text_in_its_extra_state_is_wrapped_and_resumes(world, folder):
    class Named(nn.Linear):
        name = "first"

        def get_extra_state(self):
            return {"name": self.name, "nothing": None}

        def set_extra_state(self, state):
            self.name = state["name"]

    first = Named(3, 1)
    first.name = "trained"
    train(world, folder, first, SGD(first.parameters()), 1)
    second = Named(3, 1)
    train(world, folder, second, SGD(second.parameters()), 1)
    assert second.name == "trained"


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_tensors_of_every_kind_come_back_when_added_late(world, folder):
    kinds = torch.complex128, torch.complex32, torch.float8_e5m2fnuz, torch.uint16, torch.uint64
    values = {
        "parameter": nn.Parameter(X.clone()),
        "frozen": nn.Parameter(X.clone(), requires_grad=False),
        "leaf": X.to(torch.complex128).requires_grad_(),
        "sparse": [X.to_sparse(), X.to_sparse_csr()],
        "dtypes": [X.t().to(kind) for kind in kinds],
    }
    first = {}
    with Run(world, folder, state=first):
        first.update(values)
    second = {}
    with Run(world, folder, state=second):
        assert repr(second) == repr(values)


def test_sparse_momentum_resumes(world, folder):
    def go(name, steps):
        torch.manual_seed(0)
        model = nn.Embedding(5, 2, sparse=True)
        opt = SGD(model.parameters(), 0.1, momentum=0.5)
        with Run(world, folder / name, state={"model": model, "opt": opt}) as run:
            while run.global_step < steps:
                opt.zero_grad()
                model(torch.tensor([1, 1, run.global_step])).square().sum().backward()
                opt.step()
                run.step()
        return model.weight

    go("cut", 2)
    assert go("cut", 4).equal(go("whole", 4))


def test_a_model_of_complex_numbers_resumes(world, folder):
    def go(name, steps):
        torch.manual_seed(0)
        model = nn.Linear(3, 1, dtype=torch.complex128)
        opt = DistributedOptimizer(world, model, AdamW(model.parameters()))
        with Run(world, folder / name, state={"model": model, "opt": opt}) as run:
            while run.global_step < steps:
                opt.zero_grad()
                opt.backward(model(X.to(torch.complex128)).abs().sum())
                opt.step()
                run.step()
        return model.weight

    go("cut", 2)
    assert go("cut", 4).equal(go("whole", 4))

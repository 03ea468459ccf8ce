"""hpcload.accelerate.Accelerator on real ranks, against one plain PyTorch process."""

import io
import os
from unittest import mock

import numpy as np
import pytest
import torch
from torch.nn.functional import mse_loss

import hpcload
from hpcload.errors import ArgumentError

pytestmark = [pytest.mark.mpi, pytest.mark.slow]
X = np.random.default_rng(0).normal(size=(13, 3)).astype(np.float32)
DATA = {"x": X, "y": X[:, :1] ** 2}


@pytest.fixture(autouse=True)
def accelerate(world):
    """accelerate, whose state, process group and variables end with the test."""
    with mock.patch.dict(os.environ):
        import accelerate

        if world.num_nodes == 1:
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        yield accelerate
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()


def parts():
    torch.manual_seed(0)
    model = torch.nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
    return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def loss_of(model, batch, masked):
    errors = mse_loss(model(batch["x"]), batch["y"], reduction="none")
    mask = batch["y"] > 0.2 if masked else torch.ones_like(errors)
    return (errors * mask).sum() / mask.sum()  # NaN, with its gradient, if none is counted


def one_process(alone, size, masked):
    model, optimizer, scheduler = parts()
    store = hpcload.Store.from_arrays(alone, DATA)
    loader = hpcload.Loader(alone, store, global_batch_size=size, device="cpu")
    for _ in loader.epochs(2):
        for batch in loader:
            optimizer.zero_grad()
            loss_of(model, batch, masked).backward()
            optimizer.step()
            scheduler.step()
    return model


@pytest.mark.parametrize(("size", "accumulate", "masked"), [(3, 2, False), (1, 9, True)])
def test_training_resuming_and_evaluation(world, alone, folder, size, accumulate, masked):
    own = {name: np.array_split(rows, world.size)[world.rank] for name, rows in DATA.items()}
    store = hpcload.Store.from_arrays(world, own)
    expected = one_process(alone, size * accumulate, masked)

    def train(checkpoint=None):
        accelerator = hpcload.accelerate.Accelerator(
            world,
            gradient_accumulation_steps=accumulate,
            count_items=(lambda batch: (batch["y"] > 0.2).sum()) if masked else None,
        )
        model, optimizer, scheduler, loader, test = accelerator.prepare(
            *parts(),
            hpcload.Loader(world, store, global_batch_size=size),
            hpcload.Loader(world, store, global_batch_size=4, shuffle=False),
        )
        if checkpoint:
            accelerator.load_state(checkpoint)
        saved = []
        for _ in loader.epochs(2):
            for batch in loader:
                assert len(batch["x"])
                with accelerator.accumulate(model):
                    accelerator.backward(loss_of(model, batch, masked))
                    optimizer.step()
                    scheduler.step()
                    optimizer.zero_grad()
                if accelerator.sync_gradients and not checkpoint:
                    saved.append(accelerator.save_state(folder / str(len(saved))))
            rows = [accelerator.gather_for_metrics(batch["x"]) for batch in test]
            np.testing.assert_array_equal(torch.cat(rows), X)
        weights = accelerator.unwrap_model(model).state_dict()
        torch.testing.assert_close(weights, expected.state_dict())
        world.barrier()
        return saved

    for checkpoint in train()[:-1]:
        train(checkpoint)


def test_batch_norm_and_a_resume_that_skips_batches(world, alone, folder):
    images = np.random.default_rng(1).normal(size=(7, 2, 5)).astype(np.float32)

    def network():
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Conv1d(2, 2, 1), torch.nn.BatchNorm1d(2))
        return model, torch.optim.SGD(model.parameters(), 0.1)

    expected, optimizer = network()
    loader = hpcload.Loader(alone, images, global_batch_size=3, device="cpu")
    for _ in loader.epochs(2):
        for batch in loader:
            optimizer.zero_grad()
            mse_loss(expected(batch), batch).backward()
            optimizer.step()

    for start in 0, 2, 3:
        done = start
        accelerator = hpcload.accelerate.Accelerator(world)
        loader = hpcload.Loader(world, images, global_batch_size=3)
        model, optimizer, loader = accelerator.prepare(*network(), loader)
        if done:
            accelerator.load_state(folder / str(done))
        with pytest.raises(ArgumentError, match=f"after {done} batches"):
            accelerator.skip_first_batches(loader, 1)
        for batches in accelerator.skip_first_batches(loader, done), loader:
            for batch in batches:
                optimizer.zero_grad()
                accelerator.backward(mse_loss(model(batch), batch))
                optimizer.step()
                done += 1
                if not start:
                    accelerator.save_state(folder / str(done))
        world.barrier()
        weights = accelerator.unwrap_model(model).state_dict()
        torch.testing.assert_close(weights, expected.state_dict())

    for _ in loader:
        break
    torch.save(accelerator.unwrap_model(model), io.BytesIO())  # no hook is left on it


def test_what_would_go_unweighed_is_refused(accelerate, world, several):
    accelerator = hpcload.accelerate.Accelerator(world)
    loader = hpcload.Loader(world, X, global_batch_size=4)
    with pytest.raises(ArgumentError, match=r"Use hpcload\.accelerate"):
        accelerate.Accelerator(cpu=True).prepare(loader)
    with pytest.raises(ArgumentError, match="within a loop over one"):
        accelerator.backward(torch.ones(1, requires_grad=True))
    rows = torch.cat(list(accelerator.prepare(loader)))
    with pytest.raises(ArgumentError, match="filler"):
        accelerator.gather_for_metrics(rows)


def test_bad_samples_count_in_no_window_or_result(world):
    good = [0, 2, 8, 9, 10, 11, 12]  # none of the second batch, and one of the third

    def check(sample, rng):
        if sample["k"] not in good:
            raise ValueError("bad")
        return sample

    samples = [{"x": X[k], "y": DATA["y"][k], "k": k} for k in range(len(X))]
    options = {"global_batch_size": 3, "shuffle": False, "transform": check, "skip_bad": 6}
    accelerator = hpcload.accelerate.Accelerator(world, gradient_accumulation_steps=5)
    model, optimizer, _, loader = accelerator.prepare(
        *parts(), hpcload.Loader(world, samples, **options)
    )
    seen = []
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(loss_of(model, batch, False))
            optimizer.step()
        seen += accelerator.gather_for_metrics(batch["k"]).tolist()
    assert seen == good
    expected, optimizer, _ = parts()
    loss_of(expected, {name: torch.tensor(x[good]) for name, x in DATA.items()}, False).backward()
    optimizer.step()
    torch.testing.assert_close(accelerator.unwrap_model(model).state_dict(), expected.state_dict())

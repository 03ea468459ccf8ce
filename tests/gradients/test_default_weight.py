"""`Gradients` weights by the loader's rows, and refuses weights that differ between ranks."""

import contextlib

import numpy as np
import pytest

import hpcload
from hpcload import ArgumentError, Gradients, Loader, MismatchError

pytestmark = pytest.mark.mpi
ROWS = np.arange(12.0).reshape(12, 1) ** 2


@pytest.mark.parametrize("micro", [None, 3])
def test_an_add_with_no_weight_has_the_rows_of_the_loader(world, micro):
    loader = Loader(world, ROWS, global_batch_size=11, micro_batch_size=micro, shuffle=False)
    grads = Gradients(world, {"w": np.zeros(1)})
    means = []
    for batch in loader:
        for part in loader.micro_batches(batch):
            grads.add({"w": part.mean(0)})
        means.append(grads.reduce()["w"][0])
    assert means == pytest.approx([ROWS[:11].mean(), ROWS[11, 0]])


def test_single_samples_of_uneven_shares_need_a_weight(world, several):
    grads = Gradients(world, {"w": np.zeros(1)})
    for batch in Loader(world, ROWS[:11], global_batch_size=11):
        for row in batch:
            grads.add({"w": row})
        with pytest.raises(ArgumentError, match="weight="):
            grads.reduce()


@pytest.mark.parametrize("in_run", [False, True])
@pytest.mark.parametrize("library", ["in place", "numpy", "jax.numpy"])
@pytest.mark.parametrize("cause", ["start", "rate"])
def test_weights_that_differ(world, several, folder, in_run, library, cause):
    if cause == "rate" and library != "in place" and not in_run:
        pytest.skip("only a Run's state shows arrays that have been replaced")
    xp = np if library == "in place" else pytest.importorskip(library)
    params = {"w": xp.full(3, 2.0 + world.rank * (cause == "start"))}
    grads = Gradients(world, params)
    run = hpcload.Run(world, folder, state={"params": params}, save_every=2, progress=False)
    refused = pytest.raises(MismatchError, match="w' on rank")
    with refused, run if in_run else contextlib.nullcontext():
        for _ in range(4):
            grads.add({"w": params["w"] - 1})
            change = (0.1 + 0.1 * world.rank * (cause == "rate")) * grads.reduce()["w"]
            if library == "in place":
                params["w"] -= change
            else:
                params["w"] = params["w"] - change
            if in_run:
                run.step()
    assert not list(folder.glob("*step*"))


@pytest.mark.parametrize("like", ["weights", "pattern", "buffer"])
def test_arrays_that_differ_on_purpose(world, folder, like):
    params = {"w": np.ones(3)}
    own = {"w": np.full(3, 5.0 + world.rank)}
    pattern = {"w": np.full(3, 0.5 + world.rank)}
    grads = Gradients(world, {"weights": params, "pattern": pattern, "buffer": own}[like])

    def step():
        own["w"] += world.rank
        grads.add(own)
        params["w"] -= 0.1 * grads.reduce()["w"]

    for _ in range(4):
        step()
    with hpcload.Run(world, folder, state={"params": params, "own": own}, progress=False) as run:
        for _ in range(4):
            step()
            run.step()
    assert hpcload.check_replicas(world, params) == []


def test_reproducible_mode_refuses_ranks_and_jobs_that_differ(world, several, folder, monkeypatch):
    observe = hpcload.reproducibility._observe
    with hpcload.init(world.comm) as own:
        grads = Gradients(own, {"w": np.zeros(1)}, reproducible=True)
        with hpcload.Run(own, folder, state={}, progress=False) as run:
            run.step()
        del grads
    for version, cause in (str(world.rank), "on rank 0"), ("0", "in the job before"):
        changed = observe() | {"NumPy": version}
        monkeypatch.setattr("hpcload.reproducibility._observe", changed.copy)
        with hpcload.init(world.comm) as own, pytest.raises(ArgumentError, match=cause):
            Gradients(own, {"w": np.zeros(1)}, reproducible=True)
            with hpcload.Run(own, folder, state={}, progress=False):
                pass

"""A Run over a world whose loaders are on its parts. test_device_mesh.py has whole programs."""

import json
import random

import numpy as np
import pytest

from hpcload import (
    ArgumentError,
    CheckpointError,
    Gradients,
    Loader,
    MismatchError,
    Run,
    Sampler,
    load_checkpoint,
)

pytestmark = pytest.mark.mpi
DATA = np.arange(12.0)


@pytest.fixture
def part(world, several):
    """Each rank is one stage."""
    with world.split(world.rank) as part:
        yield part


def test_stages_resume_their_own_weights_and_never_save_half_an_update(world, part, folder):
    def train(steps):
        params = {f"w{world.rank}": np.zeros(1)}
        grads = Gradients(part, params)
        loader = Loader(part, DATA, batch_size=2, shuffle=False)
        with Run(world, folder, state={"params": params, "loader": loader}, save_every=1) as run:
            for batch in loader.steps(steps):
                grads.add({name: batch.mean(keepdims=True) * (1 + world.rank) for name in params})
                if run.global_step % 2:
                    for name, mean in grads.reduce().items():
                        params[name] += mean
                else:
                    with pytest.raises(ArgumentError, match="half accumulated"):
                        run.save()
                run.step()

    train(2)
    train(6)
    saved = load_checkpoint(folder)["params"]
    assert saved == {f"w{k}": 16.5 * (1 + k) for k in range(world.size)}
    events = map(json.loads, (folder / "events.jsonl").read_text().splitlines())
    assert sum(each.get("samples", 0) for each in events) == 12


def test_ranks_that_share_a_samplers_batches_draw_alike(world, part, folder):
    random.seed(world.rank)
    np.random.seed(world.rank)
    sampler = Sampler(12, part.rank, part.size, batch_size=4)
    with Run(world, folder, state={"sampler": sampler}) as run:
        for batch in sampler:
            mine = batch, random.random(), np.random.random()
            assert world.broadcast(mine) == mine
            run.step()


@pytest.mark.parametrize("options", [{"max_norm": 1.0}, {"nonfinite": "skip"}])
def test_options_that_would_see_one_stage_are_refused(world, part, folder, options):
    params = {"w": np.zeros(1)}
    state = {"params": params, "loader": Loader(part, DATA, batch_size=4)}
    refusal = pytest.raises(ArgumentError, match=f"With {next(iter(options))}.* whole model's")
    with refusal, Run(world, folder, state=state) as run:
        grads = Gradients(part, params, **(options if world.rank == 1 else {}))
        run.save()
    with refusal:
        Run(world, folder, state=state).__enter__()
    del grads
    with Run(world, folder, state=state):
        pass


def test_parts_that_would_get_other_batches_are_refused(world, part, folder):
    def enter(**state):
        with Run(world, folder, state=state):
            pass

    with pytest.raises(ArgumentError, match="4 as the global batch size of 'a', and part 1 has 5"):
        enter(a=Loader(part, DATA, batch_size=4 + world.rank))
    with pytest.raises(ArgumentError, match="on different worlds"):
        enter(a=Loader(part, DATA, batch_size=4), b=Loader(world, DATA, batch_size=4))
    with pytest.raises(MismatchError, match="state"):
        enter(a=Loader(world, DATA, batch_size=4), **{f"b{world.rank}": np.zeros(1)})
    loader = Loader(part, DATA, batch_size=2)
    loader.skip(world.rank)
    with (
        pytest.raises(CheckpointError, match="the place of 'a'"),
        Run(world, folder, state={"a": loader}) as run,
    ):
        for _ in loader:
            run.step()

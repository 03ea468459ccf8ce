"""What moves a loader's position, and what only looks."""

import itertools

import pytest

from hpcload import HpcloadError, Loader, Permutation, Run, Sampler, load_checkpoint

pytestmark = pytest.mark.mpi


@pytest.fixture(params=["loader", "sampler"])
def batches(request, alone):
    if request.param == "sampler":
        return Sampler(12, batch_size=4)
    return Loader(alone, range(12), batch_size=4, workers=0)


def seen(batches):
    return [int(k) for batch in batches for k in batch]


def test_a_further_pass_repeats_the_epoch_and_moves_nothing(batches):
    epochs = []
    for epoch in batches.epochs(10):
        epochs.append(epoch)
        first, state = seen(batches), batches.state_dict()
        assert seen(batches) == first == list(Permutation(12, 0, epoch))
        assert batches.state_dict() == state
    assert epochs == list(range(10))
    assert seen(batches) != seen(batches) and batches.epoch == 12


def test_a_pass_within_a_pass_leaves_its_position_alone(batches):
    for epoch in batches.epochs(2):
        for step, _ in enumerate(batches, 1):
            assert seen(batches) == list(Permutation(12, 0, epoch))
            state = batches.state_dict()
            assert step == 1 or (state["epoch"], state["position"]) == (epoch, 4 * step)


def test_a_further_pass_of_a_restored_epoch_is_whole(batches):
    batches.load_state_dict({**batches.state_dict(), "position": 8})
    for _ in batches.epochs(1):
        assert (len(seen(batches)), len(seen(batches))) == (4, 12)


def test_a_pass_after_an_evaluation_of_the_epoch_is_the_one_that_trains(alone, batches, tmp_path):
    with Run(alone, tmp_path, state={"batches": batches}) as run:
        for _ in batches.epochs(1):
            list(batches)
            for _ in itertools.islice(batches, 2):
                run.step()
            assert load_checkpoint(run.save())["batches"]["position"] == 8


def test_a_run_saves_no_look_at_one_batch(alone, batches, tmp_path):
    with Run(alone, tmp_path, state={"batches": batches}) as run:
        run.step()
        next(iter(batches))
    assert load_checkpoint(tmp_path)["batches"]["position"] == 0


@pytest.mark.parametrize("workers", [0, 2])
def test_peek_gives_the_next_batch_and_moves_nothing(world, numbers, workers):
    loader = Loader(world, numbers(10), global_batch_size=4, workers=workers)
    expected = loader.peek()["y"].tolist()
    for batch in itertools.chain.from_iterable([loader] * 2):
        assert batch["y"].tolist() == expected
        state, expected = loader.state_dict(), loader.peek()["y"].tolist()
        assert loader.state_dict() == state and loader.indices.tolist() == batch["y"].tolist()
    with pytest.raises(HpcloadError, match="no batch"):
        Loader(world, numbers(0), batch_size=1).peek()

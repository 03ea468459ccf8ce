import itertools

import numpy as np
import pytest

from hpcload import ArgumentError, ArgumentTypeError, Loader, MismatchError

WEIGHTS = np.tile([0, 1, 3, 0], 1000)


@pytest.mark.parametrize("scale", [1, 1e307, 5e-324])
def test_draws_follow_the_weights(alone, scale):
    loader = Loader(alone, range(4000), batch_size=4000, weights=WEIGHTS * scale)
    (first,), (second,) = loader, loader
    counts = np.bincount(first % 4, minlength=4)
    assert counts[0] == counts[3] == 0 and abs(counts[1] - 1000) < 100
    assert len(set(first.tolist())) < 2000 and (first != second).any()


def test_repeats_get_other_random_numbers(alone):
    options = {"weights": [1] + [0] * 19, "transform": lambda _, rng: rng.random()}
    assert len(set(Loader(alone, range(20), batch_size=20, **options).peek().tolist())) == 20


def test_what_is_refused(alone):
    for options, text in [
        ({"weights": [1, -1, 1]}, "sample 1 has -1"),
        ({"weights": [1, 1, np.nan]}, "sample 2 has nan"),
        ({"weights": [np.inf, 1, 1]}, "sample 0 has inf"),
        ({"weights": [0, 0, 0]}, "all 0"),
        ({"weights": [1, 1]}, "each of the 3 samples"),
        ({"weights": "y"}, "one number a sample"),
        ({"weights": [1, 1, 1], "shuffle": False}, "shuffle=False cannot"),
        ({"weights": [1, 1, 1], "sampler": [0]}, "sampler= cannot"),
    ]:
        with pytest.raises((ArgumentError, ArgumentTypeError), match=text):
            Loader(alone, range(3), batch_size=1, **options)


def test_other_weights_resume_only_between_epochs(alone):
    first, second = (Loader(alone, range(3), batch_size=2, weights=[1, 1, k]) for k in (1, 2))
    next(batches := iter(first))
    with pytest.raises(ArgumentError, match="from an epoch's start"):
        second.load_state_dict(first.state_dict())
    list(batches)
    second.load_state_dict(first.state_dict())
    assert second.epoch == 1


@pytest.mark.mpi
def test_one_rank_resumes_on_several(world, alone, numbers, joined):
    store = numbers(4000, placement="sharded")
    reference = Loader(alone, store, global_batch_size=500, weights=WEIGHTS)
    list(itertools.islice(batches := iter(reference), 3))
    loader = Loader(world, store, global_batch_size=500, weights=WEIGHTS.astype("f4"))
    loader.load_state_dict(reference.state_dict())
    assert [*map(sorted, joined(loader))] == [sorted(batch["y"].tolist()) for batch in batches]


@pytest.mark.mpi
def test_the_ranks_must_agree(world, several):
    with pytest.raises(MismatchError, match="weights"):
        Loader(world, range(2), batch_size=1, weights=[1, world.rank])

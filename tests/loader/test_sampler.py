import json
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpcload import ArgumentError, Permutation, Sampler


@given(st.integers(0, 60), st.integers(1, 6), st.integers(1, 20), st.booleans())
def test_the_ranks_share_one_order(n, size, total, drop_last):
    options = {"global_batch_size": total, "seed": 5, "drop_last": drop_last}
    samplers = [Sampler(n, rank, size, **options) for rank in range(size)]
    for epoch in range(2):
        steps = list(zip(*map(list, samplers), strict=True))
        assert len(steps) == len(samplers[0])
        flat = [index for step in steps for share in step for index in share]
        assert flat == list(Permutation(n, 5, epoch))[: n - n % total if drop_last else n]


def test_resumes_on_another_rank_count_and_batch_size():
    first = Sampler(20, batch_size=6, seed=3)
    seen = next(iter(first))
    state = json.loads(json.dumps(first.state_dict()))
    for rank in range(3):
        (later := Sampler(20, rank, 3, batch_size=2)).load_state_dict(state)
        seen += [index for batch in later for index in batch]
    assert sorted(seen) == list(range(20)) and later.epoch == 1
    with pytest.raises(ArgumentError, match="another data set"):
        Sampler(21, batch_size=2).load_state_dict(state)


def test_a_pass_is_finished_by_its_last_batch():
    sampler = Sampler(8, batch_size=4)
    for epoch in range(2):
        batches = iter(sampler)
        assert next(batches) + next(batches) == list(Permutation(8, 0, epoch))


def test_a_batch_of_ten_billion_samples_takes_little_memory():
    tracemalloc.start()
    batch = next(iter(Sampler(10**10, 1000, 1024, batch_size=256)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(set(batch)) == 256 and peak < 1 << 20


def test_serves_as_a_batch_sampler():
    from torch.utils.data import DataLoader

    loader = DataLoader(range(10), batch_sampler=Sampler(10, 1, 2, batch_size=2, shuffle=False))
    assert [batch.tolist() for batch in loader] == [[2, 3], [6, 7], [9]]


def test_the_manuals_options_take_an_empty_share_and_spare_the_generator():
    import torch
    from torch.utils.data import DataLoader, default_collate

    loader = DataLoader(
        range(3),
        batch_sampler=Sampler(3, 1, 2, batch_size=1, shuffle=False),
        collate_fn=lambda samples: default_collate(samples) if samples else None,
        generator=torch.Generator(),
    )
    before = torch.get_rng_state()
    assert list(loader) == [1, None]
    assert torch.equal(before, torch.get_rng_state())

import pytest

import hpcload
from hpcload.generators import capture_generators, restore_generators
from hpcload.loader.batches.device import Gpu, idle_gpus


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    return torch


@pytest.mark.parametrize(
    ("gpus", "idle"),
    [
        ([Gpu(0, 4, (None,))] * 3, [3, 0, 0]),
        ([Gpu(0, 2, (None,)), Gpu(1, 2, (None,))] * 2, [0] * 4),
        ([Gpu(0, 1, ("0",)), Gpu(0, 1, ("1",))], [0, 0]),
        ([Gpu(0, 2, ("0,1",)), Gpu(0, 2, ("2,3",)), None], [0] * 3),
    ],
)
def test_one_rank_is_told_if_some_share_a_gpu_while_others_are_idle(gpus, idle):
    assert [idle_gpus(gpus, rank) for rank in range(len(gpus))] == idle


@pytest.mark.gpu
def test_threads_take_the_gpu_that_the_loader_was_made_on(torch, alone):
    def where(sample, rng):
        return torch.cuda.current_device()

    with torch.cuda.device(1):
        loader = hpcload.Loader(alone, range(8), batch_size=2, transform=where, device="cuda")
        assert all(batch.device.index == 1 and (batch == 1).all() for batch in loader)
    assert next(iter(loader)).device.index == 1


@pytest.mark.gpu
def test_the_generator_of_a_gpu_that_is_not_current_is_restored(torch):
    torch.rand(1, device="cuda:1")
    saved, drawn = capture_generators(), torch.rand(4, device="cuda:1")
    restore_generators(saved)
    assert torch.equal(torch.rand(4, device="cuda:1"), drawn)

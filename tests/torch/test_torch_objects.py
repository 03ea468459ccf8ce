"""The rest of hpcload, given PyTorch's objects."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import mse_loss
from torch.utils.data import TensorDataset

import hpcload

pytestmark = pytest.mark.mpi


@pytest.mark.filterwarnings("error")
def test_a_resume_may_step_the_scheduler_first(world, folder, pair, data):
    for resumed in False, True:
        model, _ = pair()
        inner = torch.optim.SGD(model.parameters(), 0.1)
        opt = hpcload.torch.DistributedOptimizer(world, model, inner)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(opt, 0.5)
        with hpcload.Run(world, folder, state={"opt": opt, "scheduler": scheduler}):
            if resumed:
                scheduler.step()
            else:
                opt.backward(model(data[0]).sum())
                opt.step()
    assert opt.param_groups[0]["lr"] == 0.05


def test_stock_ddp_with_exact_weighting(world, pair, data):
    ours, reference = pair()
    hpcload.torch.init_process_group(world, "gloo")
    ddp = nn.parallel.DistributedDataParallel(ours)
    opt, plain = (torch.optim.SGD(model.parameters(), 0.1) for model in (ddp, reference))
    loader = hpcload.Loader(world, TensorDataset(*data), global_batch_size=11, device="cpu")
    for (x, y), rows in zip(loader, hpcload.Sampler(23, global_batch_size=11), strict=True):
        total = world.allreduce(torch.tensor(len(x)).numpy()).item()
        opt.zero_grad()
        (mse_loss(ddp(x), y, reduction="sum") / 2 * world.size / total).backward()
        opt.step()
        plain.zero_grad()
        mse_loss(reference(data[0][rows]), data[1][rows]).backward()
        plain.step()
    del ddp, opt  # PyTorch can deadlock if DDP outlives its group
    dist.destroy_process_group()
    torch.testing.assert_close(ours.state_dict(), reference.state_dict(), atol=1e-5, rtol=0)


def test_state_dicts_are_averaged_repaired_and_streamed(world):
    model = nn.BatchNorm1d(2).bfloat16()
    model.running_mean.fill_(4.0 * (world.rank == 0))
    model.num_batches_tracked.fill_(world.rank)
    hpcload.federated_average(
        world, model.state_dict(), weight=1 if world.rank else max(world.size - 1, 1)
    )
    assert model.running_mean.tolist() == [2 if world.size > 1 else 4] * 2
    assert model.num_batches_tracked.item() == world.size - 1
    model.running_var.fill_(1 + world.rank)
    assert hpcload.repair_replicas(world, model) == list(range(1, world.size))
    got = hpcload.stream(world, None if world.rank else model.state_dict())
    torch.testing.assert_close(got, dict(model.state_dict()), atol=0, rtol=0)


def test_a_checkpoint_of_a_module_names_a_misfit(world, folder):
    model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3)).bfloat16()
    hpcload.repair_replicas(world, model)
    with hpcload.Run(world, folder, state={"model": model}):
        pass
    torch.testing.assert_close(hpcload.load_checkpoint(folder)["model"], model.state_dict())
    other = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)).bfloat16()
    with pytest.raises(hpcload.CheckpointError, match=r"model/0\.weight"):
        hpcload.Run(world, folder, state={"model": other}).__enter__()

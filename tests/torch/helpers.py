import torch

from hpcload import check_replicas


def assert_same(world, ours, reference, tolerance=1e-5):
    torch.testing.assert_close(ours.state_dict(), reference.state_dict(), atol=tolerance, rtol=0)
    assert check_replicas(world, ours) == []


def uneven(world, rows):
    """The last of several ranks gets nothing."""
    cuts = [len(rows) * k * k // max(world.size - 1, 1) ** 2 for k in range(world.size + 1)]
    return rows[cuts[world.rank] : cuts[world.rank + 1]]

"""What is sharded, tied or replicated is written once, and read only where it is needed."""

import numpy as np
import pytest

import hpcload
from hpcload.checkpoint import stored
from hpcload.trees.pieces import Box, Piece, Sharded

WHOLE = np.arange(7 * 5 * 6, dtype=np.int16).reshape(7, 5, 6)


class Columns:
    """Holds each rank's stretch of one axis."""

    def __init__(self, world, axis, whole=WHOLE):
        self.__sharded__, offset = self, [0, 0, 0]
        parts = np.array_split(whole, world.size, axis)
        offset[axis] = sum(part.shape[axis] for part in parts[: world.rank])
        self.piece = Piece(tuple(offset), parts[world.rank].copy())

    def state_dict(self):
        return {"x": Sharded("array", "int16", WHOLE.shape, [self.piece])}

    def load_state_dict(self, state):
        state["x"].read(*self.piece)


@pytest.mark.mpi
@pytest.mark.parametrize("block", [6, 1 << 20])
def test_pieces_are_read_however_they_were_cut(world, folder, monkeypatch, block):
    monkeypatch.setattr(stored, "BLOCK_BYTES", block)
    for k, axis in enumerate([0, 2, 1, 0]):
        held = Columns(world, axis, WHOLE * (k == 0))
        with hpcload.Run(world, folder, state={"held": held}):
            offset, values = held.piece
            assert np.array_equal(values, WHOLE[Box(offset, values.shape).slices()])
        assert np.array_equal(hpcload.load_checkpoint(folder)["held"]["x"], WHOLE)


@pytest.mark.mpi
def test_pieces_that_overlap_are_refused(world, several, alone, folder):
    with (
        pytest.raises(hpcload.CheckpointError, match="pieces of 'state/held/x' do not make up"),
        hpcload.Run(world, folder, state={"held": Columns(alone, 0)}),
    ):
        pass


@pytest.mark.mpi
def test_a_tied_array_is_stored_once_and_a_node_reads_it_once(world, folder, monkeypatch):
    import torch

    def model(value):
        layers = torch.nn.Sequential(*(torch.nn.Linear(500, 500, bias=False) for _ in range(2)))
        layers[1].weight = torch.nn.init.constant_(layers[0].weight, value)
        return layers

    with hpcload.Run(world, folder, state={"model": model(3)}):
        pass
    assert 1e6 < sum(each.stat().st_size for each in folder.rglob("*.safetensors")) < 1.1e6
    counts, read = [], stored.SafetensorsFile.read
    monkeypatch.setattr(
        stored.SafetensorsFile, "read", lambda *a: (counts.append(a[3].nbytes), read(*a))
    )
    with hpcload.Run(world, folder, state={"model": (again := model(0))}):
        assert again[1].weight.unique().tolist() == [3]
        large = sum(count for count in counts if count > 1e4)
        assert world.allreduce(np.array(large)) == 1e6 * world.num_nodes
    saved = hpcload.load_checkpoint(folder)["model"]
    assert saved["0.weight"].equal(saved["1.weight"])


@pytest.mark.mpi
@pytest.mark.parametrize("tied_at_the_end", [False, True])
def test_entries_that_are_one_array_on_some_ranks_only(world, folder, tied_at_the_end):
    for _ in range(2):
        state = {"a": np.zeros(20_000)}
        state["b"] = state["a"] if world.rank else np.zeros(20_000)
        with hpcload.Run(world, folder, state=state):
            state["a"] = state["a"] + 1
            state["b"] = state["a"] if tied_at_the_end and world.rank else state["b"] + 1
    assert {*state["a"], *state["b"]} == {2}


JAX = """
import socket
import jax
from jax.sharding import NamedSharding, PartitionSpec as P

world = hpcload.init()
with socket.create_server(("127.0.0.1", 0)) as free:
    address = world.broadcast(f"127.0.0.1:{free.getsockname()[1]}")
jax.distributed.initialize(address, world.size, world.rank, coordinator_bind_address=address)
mesh = jax.sharding.Mesh(np.array(jax.devices()), ("x",))
whole = np.arange(36.0).reshape(6, 6).astype(jax.numpy.bfloat16)
axes = P("x") if world.size == 2 else P(None, "x")
first = not os.path.exists("run")

def put(array, axes):
    return jax.make_array_from_callback(array.shape, NamedSharding(mesh, axes), array.__getitem__)

numbers = put(np.arange(12, dtype=np.uint32).reshape(6, 2) * first, P("x"))
state = {"w": put(whole * first, axes), "copies": put(whole * first, P())}
state["keys"] = jax.random.wrap_key_data(numbers)
with hpcload.Run(world, "run", state=state, check_every=1) as run:
    run.step()
    assert state["w"].sharding.spec == axes
    for shard in *state["w"].addressable_shards, *state["copies"].addressable_shards:
        assert np.array_equal(shard.data, whole[shard.index]) and shard.data.dtype == whole.dtype
    [shard] = state["keys"].addressable_shards
    assert np.array_equal(jax.random.key_data(shard.data), np.arange(12).reshape(6, 2)[shard.index])
assert np.array_equal(hpcload.load_checkpoint("run")["w"], whole)
"""


def test_sharded_jax_arrays_resume_on_another_rank_count(start):
    for ranks in 2, 3:
        start(JAX, ranks).wait(180).ok()

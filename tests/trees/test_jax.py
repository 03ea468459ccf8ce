import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import hpcload

pytestmark = pytest.mark.mpi


@functools.partial(jax.tree_util.register_dataclass, data_fields=["w"], meta_fields=["act"])
@dataclasses.dataclass(frozen=True)
class Layer:
    w: object
    act: object


def params(k):
    return {
        "a": [Layer(jnp.full((2, 3), k, "bfloat16"), jnp.tanh)],
        "b": (jnp.full(2, k, "f4"), None),
    }


def everything(k):
    opt = jax.tree.map(lambda x: x + k, optax.adam(0.1).init(params(k)))
    odd = {"weak": jnp.full(2, float(k)), "f8": jnp.array(k, "float8_e4m3fn")}
    return {"params": params(k), "opt": opt, "key": jax.random.key(k), **odd}


def assert_same(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for one, other in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert isinstance(one, jax.Array) and jax.typeof(one) == jax.typeof(other)
        assert (one == other).all()


@pytest.mark.parametrize("reproducible", [False, True])
def test_reduce_gives_the_same_tree_and_its_own_memory(world, reproducible):
    grads, means = hpcload.Gradients(world, params(0), reproducible=reproducible), []
    for scale in 2, 4:
        grads.add(params(scale * world.rank))
        means.append(grads.reduce())
    assert_same(means, [params(world.size - 1), params(2 * (world.size - 1))])
    with pytest.raises(hpcload.ArgumentTypeError, match="outside jit"):
        jax.jit(grads.add)(params(0))


def test_replicas_means_and_streams(world):
    mine = everything(world.rank)
    assert hpcload.check_replicas(world, mine) == list(range(1, world.size))
    hpcload.repair_replicas(world, mine)
    assert_same(mine, everything(0))
    assert_same(hpcload.stream(world, everything(3 + world.rank)), everything(3))
    plain = {**everything(3), "opt": optax.adam(0.1).init(jnp.ones(2, "bfloat16"))}
    del plain["params"]
    assert_same(hpcload.stream(world, None if world.rank else plain), plain)
    mean = hpcload.federated_average(world, (params(2 * world.rank), jax.random.key(world.rank)))
    assert_same(mean, (params(world.size - 1), jax.random.key(world.rank)))


def test_a_run_gives_them_back_through_the_dict(world, folder):
    with hpcload.Run(world, folder, state=(state := everything(0)), check_every=1) as run:
        state |= everything(3)
        run.step()
    with hpcload.Run(world, folder, state=(state := everything(0))):
        assert_same(state, everything(3))
    saved = hpcload.load_checkpoint(folder)
    assert saved["key"] == jax.random.key(3) and saved["opt"][0].count == 3
    assert np.array_equal(saved["params"]["a"][0]["w"], np.full((2, 3), 3))


@pytest.mark.mpi
def test_a_lone_array_is_a_pytree_too(world):
    mine, mean = jnp.full(3, float(world.rank)), [(world.size - 1) / 2] * 3
    grads = hpcload.Gradients(world, mine)
    grads.add(mine)
    assert grads.reduce().tolist() == pytest.approx(mean)
    assert hpcload.federated_average(world, mine).tolist() == pytest.approx(mean)
    assert hpcload.stream(world, None if world.rank else mine + 7).tolist() == [7] * 3

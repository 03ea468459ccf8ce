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


def train(world, folder, put, steps=9):
    """Train a local variable, and after each step give the state to `put`."""
    local = params(0)
    # Copies of the containers, which are then as good as immutable.
    state = {"params": jax.tree.map(lambda x: x, local), "opt": params(1), "key": jax.random.key(0)}
    state["reference"] = jax.tree.map(lambda x: x, local)
    grads = hpcload.Gradients(world, local)
    with hpcload.Run(world, folder, state=state, save_every=2) as run:
        local = state["params"]
        for _ in range(steps):
            grads.add(local)
            grads.reduce()
            local = {**local, "b": (local["b"][0] + 1, None)}  # "a" is frozen
            put(state, local, run.global_step)
            run.step()


def keep(state, local, step):
    state["params"] = local


@pytest.mark.filterwarnings("error")
def test_frozen_arrays_and_runs_that_do_not_train_are_not(world, folder):
    for steps in 0, 1, 9, 9:
        train(world, folder / "a", keep, steps)
    grads = hpcload.Gradients(world, frozen := params(0))
    for _ in range(2):
        grads.add(frozen)
        grads.reduce()
    with hpcload.Run(world, folder / "b", state={"params": frozen}, save_every=1) as run:
        for _ in range(3):
            run.step()


@pytest.mark.filterwarnings("error")
def test_a_reference_model_is_not_taken_for_the_trained_one(world, folder):
    state = dict.fromkeys(["params", "reference"], params(0))
    with hpcload.Run(world, folder, state=state, save_every=1) as run:
        grads = hpcload.Gradients(world, state["params"])
        for _ in range(4):
            grads.add(state["params"])
            state["params"] = grads.reduce()
            run.step()


def test_a_donated_array_is_named_as_such(world, folder):
    state = {"w": jnp.ones(3)}
    refused = pytest.raises(hpcload.ArgumentTypeError, match="donating it to jit")
    with refused, hpcload.Run(world, folder, state=state) as run:
        jax.jit(jnp.negative, donate_argnums=0)(state["w"])
        run.step()


def test_ragged_rows_of_a_jax_array_are_padded_on_the_host():
    assert hpcload.Ragged(jnp.arange(3), [0, 1, 3]).padded(-1).tolist() == [[0, -1], [1, 2]]

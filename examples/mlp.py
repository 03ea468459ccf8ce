"""A 256-128-100 multilayer perceptron in NumPy, and Adam."""

import itertools
from typing import Any

import numpy as np
import threadpoolctl
from numpy.typing import NDArray

import hpcload

Arrays = dict[str, NDArray[Any]]

# Its matrices are too small to share out, and the ranks' threads would fight over the cores.
threadpoolctl.threadpool_limits(1)


def create(inputs: int, classes: int = 10) -> Arrays:
    """Return the first weights, which are the same on every rank."""
    rng, params = np.random.default_rng(0), {}
    for k, (rows, columns) in enumerate(itertools.pairwise([inputs, 256, 128, 100, classes])):
        params[f"w{k}"] = rng.normal(0, (2 / rows) ** 0.5, (rows, columns)).astype(np.float32)
        params[f"b{k}"] = np.zeros(columns, np.float32)
    return params


def _layers(params: Arrays, x: NDArray[Any]) -> list[NDArray[Any]]:
    values = [x.reshape(len(x), -1)]
    for k in range(4):
        sums = values[-1] @ params[f"w{k}"] + params[f"b{k}"]
        values.append(np.maximum(sums, 0) if k < 3 else sums)
    return values


def backprop(params: Arrays, batch: Arrays) -> tuple[float, Arrays]:
    """Return the mean cross-entropy of a batch, and its gradient."""
    *values, logits = _layers(params, batch["x"])
    rows = np.arange(len(logits))
    logits -= logits.max(1, keepdims=True)
    logits -= np.log(np.exp(logits).sum(1, keepdims=True))
    delta, grads = np.exp(logits), {}
    delta[rows, batch["y"]] -= 1
    delta /= len(rows)
    for k in reversed(range(4)):
        grads[f"w{k}"], grads[f"b{k}"] = values[k].T @ delta, delta.sum(0)
        if k:
            delta = (delta @ params[f"w{k}"].T) * (values[k] > 0)
    return -float(logits[rows, batch["y"]].mean()), grads


def correct(params: Arrays, batch: Arrays) -> int:
    """Count the samples of a batch that the model gets right."""
    return int((_layers(params, batch["x"])[-1].argmax(1) == batch["y"]).sum())


def accuracy(world: hpcload.World, params: Arrays, loader: hpcload.Loader) -> tuple[float, int]:
    """Return the share of a loader's samples that are right, and their number. Collective."""
    counts = np.zeros(2, np.int64)
    for batch in loader:
        for part in loader.micro_batches(batch):
            counts += correct(params, part), len(part["y"])
    right, total = world.allreduce(counts).tolist()
    return right / total, total


def moments(params: Arrays) -> dict[str, Arrays]:
    """Return Adam's first state."""
    return {kind: {k: np.zeros_like(p) for k, p in params.items()} for kind in ("mean", "square")}


def adam(params: Arrays, state: dict[str, Arrays], grads: Arrays, lr: float, step: int) -> None:
    """Take Adam's step number `step`, counted from 1."""
    rate = lr * (1 - 0.999**step) ** 0.5 / (1 - 0.9**step)
    for name, grad in grads.items():
        mean, square = state["mean"][name], state["square"][name]
        # The tiny term keeps a dead unit's mean from decaying into slow subnormal numbers.
        mean += 0.1 * (grad - mean) + 1e-30
        square += 0.001 * (grad * grad - square)
        params[name] -= rate * mean / (np.sqrt(square) + 1e-8)

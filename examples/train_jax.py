"""Train an MLP in JAX with optax: mpiexec -n 2 python examples/train_jax.py

Stop it at any time and run it again, on any number of ranks: it goes on from its last checkpoint.
With --reproducible it ends on the same bits, under the conditions in docs/reproducibility.md.
"""

import itertools
from pathlib import Path
from typing import Any

import images
import jax
import jax.numpy as jnp
import optax

import hpcload

parser = images.parser(__doc__)
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--run", help="the folder for checkpoints and logs (default: under runs/)")
parser.add_argument("--reproducible", action="store_true", help="see docs/reproducibility.md")
parser.add_argument("--save-every", type=int, default=500, metavar="STEPS")
args = parser.parse_args()
adamw = optax.adamw(0.003)


def first_layers(key: jax.Array, widths: list[int]) -> list[dict[str, jax.Array]]:
    """Return the weights that every rank starts from."""
    draw, shapes = jax.nn.initializers.he_normal(), list(itertools.pairwise(widths))
    keys = jax.random.split(key, len(shapes))
    return [{"w": draw(k, s), "b": jnp.zeros(s[1])} for k, s in zip(keys, shapes, strict=True)]


def logits(params: Any, x: jax.Array, key: jax.Array | None = None) -> jax.Array:
    """With a `key`, a tenth of the hidden units drop out, the same for a whole global batch."""
    x = x.reshape(len(x), -1)
    for depth, layer in enumerate(params[:-1]):
        x = jax.nn.relu(x @ layer["w"] + layer["b"])
        if key is not None:
            x *= jax.random.bernoulli(jax.random.fold_in(key, depth), 0.9, x.shape[1:]) / 0.9
    return x @ params[-1]["w"] + params[-1]["b"]


@jax.jit
@jax.value_and_grad
def loss_and_gradient(params: Any, batch: Any, key: jax.Array) -> jax.Array:
    """The mean over the rows that are no filler."""
    scores = logits(params, batch["x"], key)
    losses = optax.softmax_cross_entropy_with_integer_labels(scores, batch["y"])
    return losses.mean(where=batch["valid"])


@jax.jit
def update(params: Any, opt: Any, key: jax.Array, mean: Any) -> dict[str, Any]:
    """Return the state after one step."""
    changes, opt = adamw.update(mean, opt, params)
    key, _ = jax.random.split(key)
    return {"params": optax.apply_updates(params, changes), "opt": opt, "key": key}


@jax.jit
def accuracy(params: Any, batch: Any) -> jax.Array:
    """The share of a batch that is right."""
    return (logits(params, batch["x"]).argmax(1) == batch["y"]).mean(where=batch["valid"])


with hpcload.init() as world:
    data = images.load(world, args.data)
    options = {"global_batch_size": 128, "normalize": data.normalize, "pad": True}
    micro = 32 if args.reproducible else None
    loader = hpcload.Loader(world, data.train, micro_batch_size=micro, **options)
    first = first_layers(jax.random.key(0), [data.pixels, 256, 128, 10])
    grads = hpcload.Gradients(world, first, max_norm=1.0, reproducible=args.reproducible)

    folder = args.run or f"runs/jax-{Path(args.data).name}"
    state = {"params": first, "opt": adamw.init(first), "key": jax.random.key(1), "loader": loader}
    with hpcload.Run(world, folder, state=state, save_every=args.save_every) as run:
        for _ in loader.epochs(args.epochs):
            for batch in loader:
                for part in loader.micro_batches(batch):  # none on a rank without rows
                    loss, gradient = loss_and_gradient(state["params"], part, state["key"])
                    grads.add(gradient)
                    run.log({"loss": loss})
                state |= update(state["params"], state["opt"], state["key"], grads.reduce())
                run.step()

    metrics = hpcload.Metrics(world)
    for batch in hpcload.Loader(world, data.test, shuffle=False, **options):
        metrics.add("accuracy", accuracy(state["params"], batch), weight=batch["valid"].sum())
    score = metrics.reduce()["accuracy"]
    if world.rank == 0:
        print(f"test accuracy {score.mean:.4f} on {score.weight:,.0f} images")

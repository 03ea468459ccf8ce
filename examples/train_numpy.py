"""Train an MLP in NumPy: mpiexec -n 2 python examples/train_numpy.py

Stop it at any time and run it again, on any number of ranks: it goes on from its last checkpoint.
"""

import hashlib
from pathlib import Path

import images
import mlp

import hpcload

parser = images.parser(__doc__)
parser.add_argument("--epochs", type=int, default=12)
parser.add_argument("--run", help="the folder for checkpoints and logs (default: under runs/)")
parser.add_argument("--reproducible", action="store_true", help="see docs/reproducibility.md")
args = parser.parse_args()

with hpcload.init() as world:
    data = images.load(world, args.data)
    loader = hpcload.Loader(
        world,
        data.train,
        global_batch_size=128,
        micro_batch_size=32 if args.reproducible else None,
        normalize=data.normalize,
    )
    test = hpcload.Loader(world, data.test, batch_size=512, shuffle=False, normalize=data.normalize)
    params = mlp.create(data.pixels)
    moments = mlp.moments(params)
    grads = hpcload.Gradients(world, params, max_norm=1.0, reproducible=args.reproducible)
    steps = args.epochs * len(loader)
    schedule = hpcload.CosineSchedule(1.0, warmup_steps=steps // 20, total_steps=steps)

    folder = args.run or f"runs/numpy-{Path(args.data).name}"
    state = {"params": params, "adam": moments, "loader": loader}
    with hpcload.Run(world, folder, state=state, save_every=1000, total_steps=steps) as run:
        run.register("lr", float, 0.002)  # `hpcload set RUN_DIR lr=0.001` changes it
        test_batches = run.preemptible(test)
        for _ in loader.epochs(args.epochs):
            for batch in loader:
                for part in loader.micro_batches(batch):  # none if this rank has no rows
                    loss, gradient = mlp.backprop(params, part)
                    grads.add(gradient)
                    run.log({"loss": loss})
                lr = run.hyperparameters["lr"] * schedule(run.global_step)
                mlp.adam(params, moments, grads.reduce(), lr, run.global_step + 1)
                run.step()

        right = sum(mlp.correct(params, batch) for batch in test_batches if len(batch["y"]))
    accuracy, count = world.comm.allreduce(right) / len(data.test), len(data.test)
    if world.rank == 0:
        digest = hashlib.sha256(b"".join(each.tobytes() for each in params.values())).hexdigest()
        print(f"test accuracy {accuracy:.4f} on {count:,} images; weights {digest[:16]}")

"""Train and evaluate in several ways: `evaluated.py FOLDER:AT:WAY...`.

The last rank gets a signal at its validation batch number AT, counted from 1 over the whole job.
Sums are of whole numbers where ways are compared across rank counts, so they are exact.
"""

import itertools
import os
import signal
import sys

import numpy as np

import hpcload

world = hpcload.init()
EPOCHS = 3


class Job:
    def __init__(self, folder, at):
        self.folder, self.at, self.seen = folder, at, 0
        self.loader = hpcload.Loader(world, range(10), global_batch_size=3, workers=0)
        self.validation = hpcload.Loader(world, range(9), global_batch_size=4, shuffle=False)
        self.own, self.scores = {"w": np.zeros(1), "rate": 1}, hpcload.Metrics(world)

    def run(self, save_every=None, **more):
        state = {"loader": self.loader, "own": self.own, **more}
        return hpcload.Run(
            world, self.folder, state=state, save_every=save_every, keep=1, progress=False
        )

    def train(self, batch):
        self.own["w"] += self.own["rate"] * world.comm.allreduce(int(sum(batch)))

    def epoch(self, run):
        for batch in self.loader:
            self.train(batch)
            run.step()

    def count(self):
        self.seen += 1
        if self.seen == self.at and world.rank == world.size - 1:
            os.kill(os.getpid(), signal.SIGUSR1)

    def score(self, run, batches, name="loss", noise=0):
        for batch in batches:
            self.count()
            errors = abs(np.asarray(batch, float) + noise - self.own["w"] + 100)
            self.scores.add(name, errors)
            run.log({f"{name} rows": 1}, weight=len(batch))
        found = self.scores.reduce()[name]
        run.log({name: found, f"{name} count": found.count})
        return found.mean


def plain(job):
    with job.run() as run:
        batches = run.preemptible(job.validation)
        for _ in job.loader.epochs(EPOCHS):
            job.epoch(run)
            run.save(loss=job.score(run, batches))


def all_in_the_state(job):
    """With work between the pass and the evaluation, two sets, and a shuffled one cut short."""
    shuffled, rng = hpcload.Loader(world, range(50), global_batch_size=5), np.random.default_rng(0)
    np.random.seed(0)
    with job.run(scores=job.scores, sets=[job.validation, shuffled], rng=rng) as run:
        first, second = map(run.preemptible, (job.validation, shuffled))
        for _ in job.loader.epochs(EPOCHS):
            for batch in job.loader:
                job.train(batch)
                job.scores.add("trained", batch)
                run.step()
            run.log({"trained": job.scores.reduce()["trained"], "reduced": len(job.scores.history)})
            job.own["rate"] += 1
            job.own["w"] *= -1
            job.score(run, itertools.islice(second, 1), "other", rng.integers(9))
            loss = job.score(run, first, noise=world.comm.bcast(np.random.randint(9)))
            job.own["w"] *= -1
            run.save(loss=loss)


def gathered(job):
    with job.run() as run:
        batches = run.preemptible(job.validation)
        for _ in job.loader.epochs(EPOCHS):
            job.epoch(run)
            values, indices = [], []
            for batch in batches:
                job.count()
                values.append(batch * job.own["w"])
                indices.append(job.validation.indices)
            run.log({"dot": job.scores.gather(values, indices) @ np.arange(9)})
            run.save()


def uneven_lists(job):
    job.loader = hpcload.Sampler(10, world.rank, world.size, global_batch_size=3)
    mine = [[k] for k in range(9) if min(k // 3, world.size - 1) == world.size - 1 - world.rank]
    job.validation = mine
    plain(job)


def first_in_a_step(job):
    with job.run(save_every=3) as run:
        batches = run.preemptible(job.validation)
        for _ in job.loader.epochs(EPOCHS):
            for batch in job.loader:
                if run.global_step % 3 == 0:
                    job.score(run, batches)
                job.train(batch)
                run.step()


def after_the_epochs(job):
    with job.run() as run:
        batches = run.preemptible(job.validation)
        for epoch in job.loader.epochs(EPOCHS):
            job.epoch(run)
            if epoch == 1:
                run.finish()
            run.save()
        for name in "abc":
            job.score(run, batches, name)


def after_a_step(job):
    with job.run(save_every=2, validation=job.validation) as run:
        batches = run.preemptible(job.validation)
        for _ in job.loader.epochs(EPOCHS):
            for batch in job.loader:
                job.train(batch)
                run.step()
                if run.global_step % 2 == 0:
                    run.save(loss=job.score(run, batches) + job.score(run, batches, "other"))


def before_a_step(job):
    with job.run() as run:
        batches = run.preemptible(job.validation)
        for _ in job.loader.epochs(EPOCHS):
            for batch in job.loader:
                job.train(batch)
                if run.global_step % 4 == 2:
                    job.score(run, batches)
                run.step()


def from_a_kept_pass(job):
    endless = hpcload.Loader(world, range(400), global_batch_size=4)
    with job.run(save_every=2, endless=endless) as run:
        batches = iter(run.preemptible(endless))
        for _ in job.loader.epochs(EPOCHS):
            for batch in job.loader:
                job.train(batch)
                run.step()
                if run.global_step % 2 == 0:
                    job.score(run, itertools.islice(batches, 3))
                    run.save()


def two_loaders(job):
    second = hpcload.Loader(world, range(6), global_batch_size=3, workers=0)
    with job.run(second=second) as run:
        batches = run.preemptible(job.validation)
        for _ in job.loader.epochs(EPOCHS):
            for batch in itertools.chain(job.loader, second):
                job.train(batch)
                run.step()
            run.save(loss=job.score(run, batches))


def half_accumulated(job):
    grads = hpcload.Gradients(world, {"w": job.own["w"]})
    with job.run() as run:
        batches = run.preemptible(job.validation)
        for _ in job.loader.epochs(EPOCHS):
            for batch in job.loader:
                grads.add({"w": np.ones(1)}, weight=len(batch))
                run.step()
            job.own["w"] += grads.reduce()["w"].round()
            run.save(loss=job.score(run, batches))


def finished_within(job):
    with job.run() as run:
        batches = run.preemptible(job.validation)
        for _ in job.loader.epochs(EPOCHS):
            for batch in job.loader:
                job.train(batch)
                run.step()
                if run.global_step == 10:
                    run.finish()
            run.save(loss=job.score(run, batches))


def cut_short(job):
    with job.run(save_every=2) as run:
        batches = run.preemptible(job.validation)
        for _ in job.loader.epochs(EPOCHS):
            for batch in job.loader:
                job.train(batch)
                run.step()
                if run.global_step % 2 == 0:
                    break
            run.save(loss=job.score(run, batches))


def with_a_counter(job):
    done = {"epochs": 0}
    with job.run(done=done) as run:
        while done["epochs"] < EPOCHS:
            if job.loader.epoch == done["epochs"]:
                job.epoch(run)
            for batch in job.validation:
                job.count()
                job.scores.add("loss", abs(batch - job.own["w"]))
                if run.preempted():
                    run.save()
            done["epochs"] += 1
            run.log(found := job.scores.reduce())
            run.save(loss=found["loss"].mean)


def sharded_torch(job):
    import torch

    torch.manual_seed(world.rank)
    layers = torch.nn.Linear(1, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1)
    model = torch.nn.Sequential(*layers)
    adam = torch.optim.Adam(model.parameters(), 0.1)
    opt = hpcload.torch.DistributedOptimizer(world, model, adam, shard=True, accumulate=2)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(opt, 0.5)
    sampler = hpcload.Sampler(9, world.rank, world.size, global_batch_size=4, shuffle=False)
    data = torch.utils.data.DataLoader(range(9), batch_sampler=sampler, collate_fn=torch.Tensor)
    with job.run(model=model, opt=opt, scheduler=scheduler) as run:
        batches = run.preemptible(data)
        for _ in job.loader.epochs(EPOCHS):
            for batch in job.loader:
                opt.zero_grad()
                opt.backward(model(torch.Tensor(batch * 1.0)[:, None]).square().mean(), len(batch))
                opt.step()
                run.step()
            scheduler.step()
            model.eval()
            with torch.no_grad():
                outputs = (model(batch[:, None])[:, 0] + torch.rand(()) for batch in batches)
                loss = job.score(run, map(torch.Tensor.numpy, outputs))
            run.save(loss=loss)
            model.train()


for folder, at, way in (each.split(":") for each in sys.argv[1:]):
    job, status = Job(f"{folder}/{way}", int(at)), 0
    try:
        globals()[way](job)
    except SystemExit as stop:
        status = stop.code
    if world.rank == world.size - 1:
        print(f"{way} {status} {job.seen};", flush=True)

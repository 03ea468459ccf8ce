"""Two small models with all that makes a run hard to repeat: shuffling, clipping and dropout."""

import hashlib

import numpy as np

import hpcload

SAMPLES, BATCH, MICRO = 1003, 250, 32


def rows_of_samples():
    rng = np.random.default_rng(0)
    x, y = (rng.standard_normal((SAMPLES, width), np.float32) for width in (12, 3))
    return {"x": x, "y": y}


def loader_of(world, placement="auto", store=None, **options):
    if store is None:
        mine = np.array_split(np.arange(SAMPLES), world.size)[world.rank]
        rows = {name: each[mine] for name, each in rows_of_samples().items()}
        store = hpcload.Store.from_arrays(world, rows, placement=placement)
    return hpcload.Loader(world, store, global_batch_size=BATCH, **options)


def digest(arrays):
    return hashlib.sha256(b"".join(np.asarray(each).tobytes() for each in arrays)).hexdigest()


class InNumpy:
    def __init__(self, world, reproducible, placement="auto", store=None, **options):
        rng = np.random.default_rng(1)
        micro = MICRO if reproducible else None
        self.loader = loader_of(world, placement, store, micro_batch_size=micro)
        shapes = {"inner": (12, 40), "outer": (40, 3)}
        self.params = {k: rng.standard_normal(s, np.float32) / 4 for k, s in shapes.items()}
        self.grads = hpcload.Gradients(
            world, self.params, max_norm=0.5, reproducible=reproducible, **options
        )
        self.state = {"params": self.params, "loader": self.loader}

    def step(self, batch, log):
        inner, outer = self.params["inner"], self.params["outer"]
        for part in self.loader.micro_batches(batch):
            x, y = part["x"].reshape(-1, 12), part["y"].reshape(-1, 3)  # patches have an axis more
            hidden = np.tanh(x @ inner)
            error = (hidden @ outer - y) / len(hidden)
            back = error @ outer.T * (1 - hidden**2)
            self.grads.add({"inner": x.T @ back, "outer": hidden.T @ error}, len(hidden))
            log({"loss": float(np.abs(error).sum())}, len(hidden))
        for name, mean in self.grads.reduce().items():
            self.params[name] -= 0.1 * mean

    def weights(self):
        return digest(self.params.values())


class InTorch:
    def __init__(self, world, reproducible, placement="auto", **options):
        import torch
        from torch import nn

        torch.manual_seed(world.rank)
        micro = MICRO if reproducible else None
        self.loader = loader_of(world, placement, micro_batch_size=micro, device="cpu")
        self.model = nn.Sequential(nn.Linear(12, 40), nn.Tanh(), nn.Dropout(0.3), nn.Linear(40, 3))
        adamw = torch.optim.AdamW(self.model.parameters(), 0.01)
        self.opt = hpcload.torch.DistributedOptimizer(
            world, self.model, adamw, max_norm=0.1, reproducible=reproducible, **options
        )
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.opt, 4, 0.8)
        self.state = {k: getattr(self, k) for k in ("model", "opt", "scheduler", "loader")}

    def step(self, batch, log):
        self.opt.zero_grad()
        for part in self.loader.micro_batches(batch):
            loss = (self.model(part["x"]) - part["y"]).square().mean()
            self.opt.backward(loss, len(part["y"]))
            log({"loss": loss}, len(part["y"]))
        self.opt.step()
        self.scheduler.step()

    def weights(self):
        return digest(self.model.state_dict().values())

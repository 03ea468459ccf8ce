"""Lightning programs as users write them, against one plain PyTorch process."""

import functools
import types

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

import hpcload

pytestmark = [pytest.mark.slow, pytest.mark.mpi, pytest.mark.filterwarnings("ignore")]

RNG = np.random.default_rng(0)
X = RNG.normal(size=(21, 2, 3))  # in batches of 5, the last has one sample
Y = RNG.integers(0, 3, 21)
SAMPLES = [(X[k], Y[k], k) for k in range(21)]


@pytest.fixture(scope="module")
def pl():
    """Imported late, so that collecting the tests does not pay for it."""
    import lightning

    yield lightning.pytorch
    if dist.is_initialized():
        dist.destroy_process_group()


@pytest.fixture(autouse=True)
def _loopback(monkeypatch, world):
    if world.num_nodes == 1:
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def network(norm=nn.Identity):
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv1d(2, 4, 1), norm(4), nn.Tanh(), nn.Flatten(), nn.Linear(12, 3)
    ).double()


def optimizer_of(net):
    optimizer = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9)
    # It halves the rate after every epoch but the first.
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "min", 0.5, 0, 100, "abs")
    return optimizer, plateau


def loader_of(world, **options):
    return hpcload.Loader(world, SAMPLES, **{"global_batch_size": 5} | options)


def reference(alone, epochs, window=1, norm=nn.Identity, limit=None):
    net = network(norm)
    optimizer, plateau = optimizer_of(net)
    loader = loader_of(alone, device="cpu")
    for _ in range(epochs):
        batches = list(loader)[:limit]
        losses = 0.0
        for start in range(0, len(batches), window):
            group = batches[start : start + window]
            loss = sum(functional.cross_entropy(net(x), y, reduction="sum") for x, y, _ in group)
            optimizer.zero_grad()
            (loss / sum(len(y) for _, y, _ in group)).backward()
            optimizer.step()
            losses += loss.item()
        plateau.step(0)
    return types.SimpleNamespace(net=net, loss=losses / 21)


@functools.cache
def module_class(pl):
    import torchmetrics

    class Classifier(pl.LightningModule):
        def __init__(self, norm=nn.Identity):
            super().__init__()
            self.net = network(norm)
            self.count = torchmetrics.SumMetric()
            self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
            self.evaluated = []
            self.predicted = []
            self.epoch_logs = {}
            self.validations = 0

        def training_step(self, batch, batch_idx):
            x, y, _ = batch
            assert len(x)
            loss = functional.cross_entropy(self.net(x), y)
            self.count(len(x))
            self.log("loss", loss, on_epoch=True)
            self.log("count", self.count, on_step=False, on_epoch=True)
            return loss

        def validation_step(self, batch, batch_idx):
            x, y, numbers = batch
            logits = self.net(x)
            self.accuracy.update(logits, y)
            self.log_dict({"val_loss": functional.cross_entropy(logits, y), "acc": self.accuracy})
            self.log("rows", float(len(x)), reduce_fx="sum", sync_dist=True)
            return numbers

        test_step = validation_step

        def on_test_batch_end(self, outputs, batch, batch_idx):
            self.evaluated += outputs.tolist()
            self.log("least", outputs.min().float() + 1, reduce_fx="min")

        def on_train_epoch_end(self):
            logged = self.trainer.callback_metrics
            self.epoch_logs[self.current_epoch] = float(logged["loss_epoch"]), int(logged["count"])

        def on_validation_end(self):
            self.validations += 1

        def predict_step(self, batch):
            self.predicted += batch[2].tolist()
            return batch[2]

        def configure_optimizers(self):
            optimizer, plateau = optimizer_of(self.net)
            return {"optimizer": optimizer, "lr_scheduler": plateau, "monitor": "loss"}

    return Classifier


def trainer_of(pl, world, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    quiet |= {"enable_checkpointing": "callbacks" in options, "accelerator": "cpu"}
    return pl.Trainer(
        strategy=hpcload.lightning.Strategy(world),
        devices=world.local_size,
        num_nodes=world.num_nodes,
        **quiet | options,
    )


def assert_same(module, expected):
    torch.testing.assert_close(
        module.net.state_dict(), expected.net.state_dict(), rtol=0, atol=1e-9
    )


@pytest.mark.parametrize(
    ("window", "norm"), [(1, nn.Identity), (2, nn.BatchNorm1d), (3, nn.Identity)]
)
def test_weights_logs_and_predictions_are_those_of_one_process(pl, world, alone, window, norm):
    module = module_class(pl)(norm)
    trainer = trainer_of(pl, world, max_epochs=3, accumulate_grad_batches=window)
    ordered = loader_of(world, shuffle=False)
    trainer.fit(module, loader_of(world), ordered)
    expected = reference(alone, 3, window, norm)
    assert_same(module, expected)
    logits = expected.net.eval()(torch.tensor(X))
    scores = {"val_loss": functional.cross_entropy(logits, torch.tensor(Y)).item(), "rows": 21}
    scores["acc"] = np.mean(logits.argmax(1).numpy() == Y)
    logged = {name: value.item() for name, value in trainer.callback_metrics.items()}
    wanted = scores | {"count": 21, "loss_epoch": expected.loss}
    assert {name: logged[name] for name in wanted} == pytest.approx(wanted, rel=1e-5)

    [tested] = trainer.test(module, ordered, verbose=False)
    assert tested == pytest.approx(scores | {"least": 1}, rel=1e-5)
    assert sorted(world.comm.allreduce(module.evaluated)) == list(range(21))
    predictions = trainer.predict(module, ordered)
    assert all(map(len, predictions))
    assert sorted(world.comm.allreduce(torch.cat(predictions).tolist())) == list(range(21))
    assert sorted(world.comm.allreduce(module.predicted)) == list(range(21))
    assert "log" not in vars(module)


def test_a_metric_logged_on_step_is_that_of_the_global_batch(pl, world, alone):
    import torchmetrics

    def metrics():
        f1 = torchmetrics.F1Score("multiclass", num_classes=3, average="macro")
        auroc = torchmetrics.AUROC("multiclass", num_classes=3)  # whose states are lists
        return torchmetrics.MetricCollection({"f1": f1, "auroc": auroc})

    class Scoring(module_class(pl)):
        def training_step(self, batch, batch_idx):
            self.metrics(batch[0][:, 0], batch[1])
            self.log_dict(self.metrics, on_epoch=True)
            return super().training_step(batch, batch_idx)

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.evaluated.append({k: self.trainer.callback_metrics[k] for k in self.metrics})

    module = Scoring()
    module.metrics = metrics()
    trainer = trainer_of(pl, world, max_epochs=1, limit_val_batches=0)
    trainer.fit(module, loader_of(world))
    plain = metrics()
    expected = [plain(x[:, 0], y) for x, y, _ in loader_of(alone, device="cpu")]
    torch.testing.assert_close(module.evaluated, expected)
    torch.testing.assert_close(trainer.callback_metrics["f1_epoch"], plain.compute()["f1"])


def test_manual_optimization_from_a_data_module(pl, world, alone):
    class Data(pl.LightningDataModule):
        def train_dataloader(self):
            return loader_of(world)

    class Manual(module_class(pl)):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            if not len(self.trainer.train_dataloader.indices):
                loss = loss * torch.nan  # as a mean over no valid labels is
            self.optimizers().zero_grad()
            self.manual_backward(loss)
            self.optimizers().step()

    module = Manual()
    module.automatic_optimization = False
    options = {"reload_dataloaders_every_n_epochs": 1, "limit_val_batches": 0}
    trainer_of(pl, world, max_epochs=2, **options).fit(module, datamodule=Data())
    assert_same(module, reference(alone, 2))


@pytest.mark.parametrize("limit", [{"max_epochs": 3}, {"max_steps": 6}], ids=["epochs", "steps"])
def test_a_resume_from_any_moment_goes_on_exactly(pl, world, alone, folder, limit):
    class Saver(pl.Callback):
        def save(self, trainer, moment):
            if trainer.current_epoch == 1:
                trainer.save_checkpoint(folder / f"{moment}.ckpt")

        def on_train_epoch_start(self, trainer, module):
            self.save(trainer, "start")

        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            if batch_idx in (2, 3, 4):  # a window's end, within a window, and the last
                self.save(trainer, batch_idx)

        def on_validation_end(self, trainer, module):
            self.save(trainer, "validated")

        def on_train_epoch_end(self, trainer, module):
            self.save(trainer, "end")

    def fit(path=None, **options):
        module = module_class(pl)()
        options |= {"enable_checkpointing": False, "num_sanity_val_steps": 0}
        trainer = trainer_of(pl, world, accumulate_grad_batches=3, **options)
        trainer.fit(
            module, loader_of(world), loader_of(world, global_batch_size=21), ckpt_path=path
        )
        return module

    expected = reference(alone, 3, 3)
    whole = fit(callbacks=[Saver()], **limit)
    assert_same(whole, expected)
    fit(max_steps=3).trainer.save_checkpoint(folder / "stopped.ckpt")
    for moment in "start", 2, 3, 4, "validated", "end", "stopped":
        module = fit(folder / f"{moment}.ckpt", **limit)
        assert_same(module, expected)
        for epoch, logs in module.epoch_logs.items():
            assert logs == pytest.approx(whole.epoch_logs[epoch], rel=1e-5), moment
        assert module.validations == (1 if moment in ("validated", "end") else 2), moment


def test_a_sampler_resumes_from_model_checkpoint_with_another_batch_size(pl, world, alone, folder):
    class Recording(module_class(pl)):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            mine = self.trainer.train_dataloader.indices.tolist()
            self.evaluated += world.comm.allreduce(mine)

    def sampled(world, size):
        generator = torch.Generator().manual_seed(1)
        sampler = torch.utils.data.RandomSampler(SAMPLES, generator=generator)
        return loader_of(world, global_batch_size=size, sampler=sampler)

    def fit(size, path):
        module = Recording()
        saver = pl.callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=7)
        stopper = pl.callbacks.EarlyStopping("val_loss", patience=9)
        trainer = trainer_of(pl, world, max_epochs=3, callbacks=[saver, stopper])
        trainer.fit(module, sampled(world, size), loader_of(world), ckpt_path=path)
        return module.evaluated

    loader = sampled(alone, 5)
    expected = [k for _ in range(3) for batch in loader for k in batch[2].tolist()]
    assert fit(5, None) == expected
    assert fit(4, folder / "step=7.ckpt") == expected[21 + 10 :]


def test_a_second_trainer_begins_the_loader_anew(pl, world, alone):
    loader = loader_of(world)
    for _ in range(2):
        module = module_class(pl)()
        options = {"limit_train_batches": 3, "accumulate_grad_batches": 2, "limit_val_batches": 0}
        trainer_of(pl, world, max_epochs=1, **options).fit(module, loader)
        assert_same(module, reference(alone, 1, 2, limit=3))


def test_what_cannot_be_right_is_refused(pl, world, several):
    class Gathering(module_class(pl)):
        def training_step(self, batch, batch_idx):
            self.all_gather(batch[0])

    cases = {
        "one Loader": (module_class(pl)(), [loader_of(world), loader_of(world)]),
        "pad=True": (
            module_class(pl)(),
            hpcload.Loader(
                world, hpcload.Store.from_arrays(world, {"x": X}), batch_size=2, pad=True
            ),
        ),
        "InstanceNorm": (
            module_class(pl)(functools.partial(nn.InstanceNorm1d, track_running_stats=True)),
            loader_of(world),
        ),
        "all_gather": (Gathering(), loader_of(world, global_batch_size=world.size + 1)),
    }
    for cause, (module, loader) in cases.items():
        with pytest.raises(hpcload.ArgumentError, match=cause):
            trainer_of(pl, world, max_epochs=1, limit_val_batches=0).fit(module, loader)

    plain = pl.Trainer(accelerator="cpu", devices=1, barebones=True, max_epochs=1)
    with pytest.raises(hpcload.ArgumentError, match=r"hpcload\.lightning\.Strategy"):
        plain.fit(module_class(pl)(), loader_of(world))


def test_bad_samples_count_in_no_window_statistic_or_score(pl, world, alone):
    bad = {1, 5, 6, 7, 8, 9, 10, 11, 12}  # all of one batch, and a share of the next

    def check(sample, rng):
        if sample[2] in bad:
            raise ValueError("bad")
        return sample

    good = [k for k in range(21) if k not in bad]
    expected = types.SimpleNamespace(net=network(nn.BatchNorm1d))
    optimizer, _ = optimizer_of(expected.net)
    x = torch.tensor(X)
    y = torch.tensor(Y)
    for window in (0, 1, 2), (3, 4):
        batches = list(filter(None, ([k for k in good if k // 5 == each] for each in window)))
        losses = [
            functional.cross_entropy(expected.net(x[rows]), y[rows], reduction="sum")
            for rows in batches
        ]
        optimizer.zero_grad()
        (sum(losses) / sum(map(len, batches))).backward()
        optimizer.step()
    score = functional.cross_entropy(expected.net.eval()(x[good]), y[good]).item()
    module = module_class(pl)(nn.BatchNorm1d)
    trainer = trainer_of(pl, world, max_epochs=1, accumulate_grad_batches=3)
    options = {"shuffle": False, "transform": check, "skip_bad": len(bad)}
    trainer.fit(module, loader_of(world, **options), loader_of(world, **options))
    assert_same(module, expected)
    logged = [float(trainer.callback_metrics[name]) for name in ("count", "rows", "val_loss")]
    assert logged == pytest.approx([len(good), len(good), score], rel=1e-5)

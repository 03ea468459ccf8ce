"""Forecast the sea's surface temperature along the equator, one and two months ahead.

    pip install xarray iris-sample-data
    mpiexec -n 2 python examples/train_forecast.py

The data is the Met Office's OSTIA analysis, as monthly means from April 2006 to September 2010,
of which the iris-sample-data package carries a copy. Land is masked, and so reads as NaN.
"""

import argparse
from pathlib import Path

import iris_sample_data
import numpy as np
import torch
import xarray
from torch import nn

import hpcload

PATH = Path(iris_sample_data.path, "ostia_monthly.nc")
WINDOW = {"past": ("sst", [-2, -1, 0]), "future": ("sst", [1, 2])}
LONGEST_MONTH, HELD_OUT_FROM = np.timedelta64(31, "D"), np.datetime64("2009-04")

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=20)
args = parser.parse_args()


class Model(nn.Module):
    """The last month, plus a change that convolutions round the globe make of the last three."""

    def __init__(self) -> None:
        super().__init__()
        self.change = nn.Sequential(
            nn.CircularPad2d((8, 8, 0, 0)),
            nn.Conv2d(3, 16, (3, 5), padding=(1, 0)),
            nn.GELU(),
            nn.Conv2d(16, 2, (3, 5), padding=(1, 0), dilation=(1, 3)),
        )

    def forward(self, past: torch.Tensor) -> torch.Tensor:
        past = past.nan_to_num()
        return past[:, -1:] + self.change(past)


def squared_errors(forecast: torch.Tensor, truth: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Return each cell's, in square kelvin, and its weight: its area, or 0 where it is masked."""
    return ((forecast - truth.nan_to_num()) * kelvin) ** 2, area * truth.isfinite()


sst = xarray.open_dataset(PATH).surface_temperature
torch.set_num_threads(1)
torch.manual_seed(0)
with hpcload.init() as world:
    months = hpcload.Store.from_xarray(world, sst.rename("sst"))
    area = torch.tensor(sst.latitude.values).deg2rad().cos()[:, None]

    early = months.column("time") < HELD_OUT_FROM
    train, test = months.subset(early), months.subset(~early)
    mean, std = train.moments("sst", keep=(0, 1))
    kelvin = torch.from_numpy(std).float()
    options = {"normalize": dict.fromkeys(WINDOW, (mean, std)), "device": "cpu"}
    train, test = (part.windows(WINDOW, time="time", step=LONGEST_MONTH) for part in (train, test))

    model = Model()
    adamw = torch.optim.AdamW(model.parameters(), lr=0.003)
    opt = hpcload.torch.DistributedOptimizer(world, model, adamw)
    loader = hpcload.Loader(world, train, global_batch_size=4, **options)
    for _ in loader.epochs(args.epochs):
        for batch in loader:
            opt.zero_grad()
            if len(batch["past"]):
                errors, weights = squared_errors(model(batch["past"]), batch["future"])
                opt.backward((errors * weights).sum() / weights.sum(), weight=weights.sum())
            opt.step()

    metrics = hpcload.Metrics(world)
    for batch in hpcload.Loader(world, test, batch_size=4, shuffle=False, **options):
        with torch.no_grad():
            forecasts = {
                "model": model(batch["past"]),
                "persistence": batch["past"][:, -1:],
                "climatology": torch.zeros(()),  # each cell's mean over the training years
            }
        for name, forecast in forecasts.items():
            metrics.add(name, *squared_errors(forecast, batch["future"]))
    scores = metrics.reduce()
    if world.rank == 0:
        print(f"latitude-weighted RMSE of {len(test)} held-out forecasts:")
        for name, summary in scores.items():
            print(f"  {name} {summary.mean**0.5:.4f} K")

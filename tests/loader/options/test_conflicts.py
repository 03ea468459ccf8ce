import re

import numpy as np
import pytest

from hpcload import ArgumentError, Loader, Store, mix
from hpcload.loader.options.conflicts import CONFLICTS

ONES = np.ones(8)
ARGUMENTS = {
    "A mixture": {},
    "weights=": {"weights": ONES},
    "sampler=": {"sampler": range(8)},
    "cost=": {"cost": ONES},
    "shuffle=False": {"shuffle": False},
    'shuffle="local"': {"shuffle": "local"},
    'shuffle="blocks"': {"shuffle": "blocks"},
    "pad=True": {"pad": True},
    "ragged=": {"ragged": {}},
    "collate=False": {"collate": False},
    "collate=function": {"collate": list},
    "processes=": {"processes": 1},
    "workers=": {"workers": 1},
    "workers=0": {"workers": 0},
    "pin=True": {"pin": True},
    "timeout=": {"timeout": 5},
}


def make(world, *features):
    data = Store.from_arrays(world, {"x": np.arange(8)})
    if "A mixture" in features:
        data = mix({"only": data}, {"only": 1})
    options = {name: x for each in features for name, x in ARGUMENTS[each].items()}
    return Loader(world, data, batch_size=4, **options)


@pytest.mark.mpi
def test_two_features_conflict_though_each_works_alone(alone):
    for feature in ARGUMENTS:
        assert len(make(alone, feature)) == 2
    for first, second, message in CONFLICTS:
        text = message.format(first, second, processes=1)
        with pytest.raises(ArgumentError, match=re.escape(text)):
            make(alone, first, second)

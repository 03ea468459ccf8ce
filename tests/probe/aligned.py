"""Draws for 2 rows must be those of the first 2 of 7 rows, from whichever generator.

It runs as a program of its own, since it replaces the libraries' functions for good.
"""

import pickle
import random
from types import SimpleNamespace

import numpy as np
from numpy.random import default_rng

from hpcload.probe.draws import libraries
from hpcload.probe.draws.draws import DRAWS, FREE

older = default_rng(0)
np.random.seed(5)
libraries.install()
assert np.random.rand() == np.random.RandomState(5).rand()

import jax  # noqa: E402
import torch  # noqa: E402
from torch.distributions import Beta, Categorical  # noqa: E402
from torch.nn import functional  # noqa: E402

from hpcload.torch import probing  # noqa: E402

assert torch.initial_seed() < 2**32
WIDTH = 21
attention = torch.nn.MultiheadAttention(WIDTH, 3, dropout=0.5, batch_first=True)
recurrent = torch.nn.LSTM(WIDTH, WIDTH, 2, dropout=0.5, batch_first=True)


def ones(n, *axes):
    return torch.ones(n, *axes, WIDTH)


def own(n):
    return torch.Generator().manual_seed(n)


DRAWS_BY_ELEMENT = [
    lambda n: np.random.randn(n, WIDTH),
    lambda n: default_rng(n).random((n, WIDTH), np.float32),
    lambda n: np.random.RandomState(n).randint(0, 99, (n, WIDTH)),
    lambda n: np.random.Generator(np.random.Philox(n)).choice(np.arange(99), (n, WIDTH)),
    lambda n: default_rng().dirichlet(np.ones(WIDTH), n),
    lambda n: functional.dropout(ones(n), 0.5),
    lambda n: functional.dropout(ones(5, n).transpose(0, 1), 0.5),
    lambda n: torch.native_dropout(ones(n), 0.5, True)[0],
    lambda n: torch.randn(n, WIDTH, generator=own(n)),
    lambda n: torch.randn_like(ones(n)),
    lambda n: torch.randint(3, 99, (n, WIDTH)),
    lambda n: torch.empty(n, WIDTH).uniform_(2, 3),
    lambda n: torch.bernoulli(ones(n) / 2),
    lambda n: torch.empty(n, WIDTH).bernoulli_(ones(n) / 2),
    lambda n: torch.normal(ones(n), 2.0),
    lambda n: torch.normal(1.0, 2.0, (n, WIDTH)),
    lambda n: attention(*[ones(n, 4)] * 3)[0].detach(),
    lambda n: recurrent(ones(n, 4))[0].detach(),
    lambda n: jax.random.normal(jax.random.key(n), (n, WIDTH)),
    lambda n: jax.jit(lambda k: jax.random.bernoulli(k, 0.5, (n, WIDTH)))(jax.random.PRNGKey(n)),
]
DRAWS_BY_ROW = [
    lambda n: [random.gauss(0, 1) for _ in range(n)],
    lambda n: random.Random(n).choices(range(99), k=n),
    lambda n: np.random.beta(2, 2, n),
    lambda n: torch.rand(n),
    lambda n: Beta(2.0, 2.0).sample((n,)),
    lambda n: Categorical(ones(n)).sample(),
]

forms = []
DRAWS.on_form = forms.append
probing.install(SimpleNamespace(plan=SimpleNamespace(control=False)))
assert len(set(np.random.random(9))) == 9
libraries.begin_aligning()
for number, draw in enumerate(DRAWS_BY_ELEMENT + DRAWS_BY_ROW):
    few = np.asarray(draw(2), float)
    many = np.asarray(draw(7), float)
    np.testing.assert_allclose(many[-2:], few, atol=1e-6, err_msg=str(number))
    assert number >= len(DRAWS_BY_ELEMENT) or few.std() > 0, number
assert FREE not in forms
assert sorted(torch.randperm(9).tolist()) == sorted(np.random.permutation(9)) == [*range(9)]

# What is not aligned says so, and a loop that rejects draws ends.
assert len(set(np.random.normal(np.zeros(9)))) == 9
assert FREE in forms
first = random.random()
while random.random() == first:
    pass

assert isinstance(older, np.random.Generator)
for each in default_rng(0), np.random.RandomState(0), random.Random(0), np.random.rand:
    pickle.dumps(each)

"""Inspect a user's Python data set: its random generators, and whether all ranks have the same.

A data set here is an object with `__len__` and `__getitem__`, as given to a `Loader` or loaded into
a store. The package has two jobs:

- `seeding.py` gives each sample reproducible random numbers. `own_generators.py` finds the
  generators that it must seed.
- `agreement.py` checks that all ranks hold the same data set. `tables.py` finds the sequences to
  compare, and `excerpt.py` compares a few values of each.
"""

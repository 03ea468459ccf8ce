"""Give the global random generators per-rank states during a batch, and common ones between.

Ranks need different random numbers while they train on a batch, as for dropout, and equal ones
elsewhere, so that one saved state resumes on any rank count. Terms:

stream  one global generator: Python's, NumPy's, or one of PyTorch's
common  the state that a stream has between training batches, and that a checkpoint saves
own     the state that a rank's stream is seeded to for one training batch
salt    a hash of the batch's position, which goes into that seed

Read `rank_streams.py` first. It decides when to switch, with `cadence.py`. `swap.py` does the
switching, through `libraries.py`. `watching.py` and `purposes.py` serve the seeding of data sets
and loaders instead.
"""

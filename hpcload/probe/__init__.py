"""A rank's side of `hpcload verify`: it records what the program does, and then stops it.

`cli.verify` is the other side. It launches the program several times, and compares the records.
Read `plan.py` first, and then `probe.py`. Terms:

launch    one execution of the program under the MPI launcher
plan      the instructions for one launch
leader    the first launch: unbroken, and on all ranks
follower  a later launch, which applies the leader's gradients so as to keep the same weights
control   a follower with other rounding and other random numbers, which measures the noise
sketch    a small random projection of an array, which is recorded in its place
aligned   of a random draw: replaced by one that does not depend on the rank count (`draws/`)
coarse    of a program: it computes in 16 bits, so tolerances are wider

`kernels/probe.pyx`, which polls for MPI messages, is unrelated.
"""

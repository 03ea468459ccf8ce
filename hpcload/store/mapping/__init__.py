"""`Store.map`: new rows that a user's function makes, in memory or in a folder.

The source is cut into *stretches* (see `Rows.stretches`), each of which one rank maps batch by
batch. `inputs.from_map` is the way in, and goes on to `in_memory` or `on_disk`. On disk, a *mark*
is the checkpoint of one stretch, and the *recipe* identifies the function and the source.
"""

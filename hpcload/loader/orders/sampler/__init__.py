"""The order that a user's sampler gives, as in `Loader(sampler=...)`.

A resume must get the same orders from the sampler, which need have no `state_dict`. So this package
finds its state by walking its attributes, and saves what has changed since the loader was made.
Read `ordering.py` first, and then `user_order.py`. It all runs on the thread that uses the loader.
Terms:

pass   one iteration over the sampler, which gives an epoch's order
part   an object that the sampler reaches, named by its path, such as `sampler.weights`
place  one attribute of a part, or a container's contents. It is no place in an epoch
image  a copy of a value that can be compared and stored
draw   a sample's index, plus the data set's length for each earlier occurrence in the epoch
"""

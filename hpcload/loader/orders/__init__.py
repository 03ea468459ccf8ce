"""Which sample comes at each position of an epoch. `ordering.py` has the interface."""

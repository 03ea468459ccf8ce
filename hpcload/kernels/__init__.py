"""Compiled loops. They run without the GIL and know nothing of MPI's headers."""

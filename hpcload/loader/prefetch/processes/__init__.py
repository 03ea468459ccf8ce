"""Batches made in other processes, for Python code that holds the GIL."""

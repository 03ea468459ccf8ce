"""Stores over arrays that the program holds: an xarray selection, and patches."""

"""Stateless index maps over rows, which copy no samples."""

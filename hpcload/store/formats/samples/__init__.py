"""Formats that hold a file a sample."""

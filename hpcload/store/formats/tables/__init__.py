"""Formats that hold columns."""

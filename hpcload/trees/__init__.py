"""Nested state, and the arrays of any library within it."""

"""One module a file format, and what they have in common."""

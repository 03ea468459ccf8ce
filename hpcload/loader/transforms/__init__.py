"""The loader's `transform` and `normalize` options, and the built-in image steps."""

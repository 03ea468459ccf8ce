"""The ways of summing gradients over ranks."""

"""The weighted mean of gradients over adds and ranks."""

"""The order of a mixture of sources."""

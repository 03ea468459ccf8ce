"""The order that a user's sampler gives."""

"""The ways of making one batch."""

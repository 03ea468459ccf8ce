"""Which samples each rank takes at each step."""

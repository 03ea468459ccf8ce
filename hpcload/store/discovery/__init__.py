"""Which files a field means, and which of their rows belong together."""

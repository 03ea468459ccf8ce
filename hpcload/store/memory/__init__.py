"""Where rows are held: placement, allocation, remote reads, caches and codecs."""

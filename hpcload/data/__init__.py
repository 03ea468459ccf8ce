"""From files to batches: the order of samples, the store, and the loader."""

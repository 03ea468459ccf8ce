"""Making batches ahead of the training step. `prefetcher.py` has the interface."""

"""From rows to this rank's batches."""

"""Making batches ahead of the step."""

"""Make one batch from a step's samples: gather or load them, transform, collate, pad and move."""

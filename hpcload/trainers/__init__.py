"""What the adapters for other projects' trainers share."""

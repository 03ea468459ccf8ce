"""The life of a training run: when it saves and stops, and what it logs."""

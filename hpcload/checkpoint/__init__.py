"""State on disk: its format, and how it is written and restored."""

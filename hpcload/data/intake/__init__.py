"""What each rank brings to a new store: its block of the files, its arrays, or its samples."""

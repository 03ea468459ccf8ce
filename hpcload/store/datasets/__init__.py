"""What a user's Python data set holds: its random generators, and the tables of its samples."""

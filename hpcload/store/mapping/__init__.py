"""`Store.map`: new rows that a user's function makes, in memory or in a folder."""

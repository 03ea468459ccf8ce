"""The parameter server: its clients, the rank that orders their requests, and the shards."""

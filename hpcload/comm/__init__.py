"""The world of ranks: how they meet, share memory, reduce arrays and notice faults."""

"""The world of ranks: how they synchronise, share memory, reduce arrays and notice faults."""

"""The ways in which one rank sums its own adds."""

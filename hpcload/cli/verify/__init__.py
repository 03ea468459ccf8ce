"""`hpcload verify`: launch a program several ways, and compare what its probes record."""

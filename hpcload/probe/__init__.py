"""A rank's side of `hpcload verify`: it records what the program does, and then stops it."""

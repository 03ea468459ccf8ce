"""The `hpcload` command."""

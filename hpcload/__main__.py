"""`python -m hpcload` is the `hpcload` command."""

from hpcload.cli.main import main

raise SystemExit(main())

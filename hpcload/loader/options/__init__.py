"""A loader's arguments: each is checked alone in `records`, and with the others in `conflicts`."""

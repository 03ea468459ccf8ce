"""The parameter server: `client` is its interface, `serving` its threads, `rounds` its policy."""

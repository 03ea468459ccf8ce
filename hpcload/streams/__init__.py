"""The global random generators: a rank's own numbers within a step, and common ones outside."""

"""Where rows come from: one module a file format, arrays in memory, and data sets."""

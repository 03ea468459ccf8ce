"""Where rows come from: files, arrays in memory, and data sets."""

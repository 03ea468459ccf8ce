"""One HTML page on how a run went, and where its time goes."""

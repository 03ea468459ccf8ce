"""Speed and memory, each beside its peers in one run. `make bench` runs them all."""

MARK = "figure: "  # begins a line in which a job tells a result

"""The life of a training run: checkpoints, preemption, logs, metrics and reports."""

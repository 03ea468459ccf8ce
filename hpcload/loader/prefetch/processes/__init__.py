"""`processes=`: batches made in worker processes, for Python code that holds the GIL.

`InProcesses` pickles the builder and starts a `Pool`. The loader's threads then each send a task
over a `Connection` and wait for the batch. A worker runs `worker.serve`, and never starts MPI.
"""

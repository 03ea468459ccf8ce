"""Make one MPI world of the processes of torchrun, or of any launcher that sets its variables."""

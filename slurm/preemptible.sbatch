#!/bin/bash
# Train over as many allocations as it takes. With hpcload's environment active:
#
#   sbatch [--nodes=N ...] slurm/preemptible.sbatch [SCRIPT [ARGUMENT...]]
#
# Two minutes before the time limit Slurm signals the ranks. They save and exit with status 75, and
# the job puts itself back in the queue.
#
#SBATCH --job-name=hpcload
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --cpus-per-task=4
#SBATCH --time=01:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -eu
[ $# -gt 0 ] || set -- examples/train_numpy.py

# Under the wrong plugin every rank would be a world of its own.
vendor=$(MPI4PY_RC_INITIALIZE=0 python -c 'from mpi4py import MPI; print(MPI.get_vendor()[0])')
if [ "$vendor" = "Open MPI" ]; then plugin=pmix; else plugin=pmi2; fi
export OMP_NUM_THREADS=$SLURM_CPUS_PER_TASK

# SIGTERM means that Slurm has decided: it requeues a preempted job, and not a cancelled one.
decided=no
trap decided=yes TERM

status=0
srun --mpi=$plugin --cpus-per-task="$SLURM_CPUS_PER_TASK" python "$@" || status=$?
if [ $status = 75 ] && [ $decided = no ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $status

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
#SBATCH --no-kill
#SBATCH --requeue
#SBATCH --open-mode=append
set -eu
[ $# -gt 0 ] || set -- examples/train_numpy.py

# SIGTERM means that Slurm has decided: it requeues a preempted job, and not a cancelled one.
decided=no
trap decided=yes TERM

status=0
hpcload launch -- python "$@" || status=$?
if [ $status = 75 ] && [ $decided = no ]; then
    # The last task of an array has the array's own id, which would requeue all its tasks.
    task=${SLURM_ARRAY_TASK_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}
    scontrol requeue "${task:-$SLURM_JOB_ID}"
fi
exit $status

#!/bin/bash
# Train on CPUs. With hpcload's environment active:
#
#   sbatch [--nodes=N ...] slurm/cpu.sbatch [SCRIPT [ARGUMENT...]]
#
#SBATCH --job-name=hpcload
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --cpus-per-task=4
#SBATCH --time=01:00:00
#SBATCH --signal=USR1@120
set -eu
[ $# -gt 0 ] || set -- examples/train_numpy.py

# Under the wrong plugin every rank would be a world of its own.
vendor=$(MPI4PY_RC_INITIALIZE=0 python -c 'from mpi4py import MPI; print(MPI.get_vendor()[0])')
if [ "$vendor" = "Open MPI" ]; then plugin=pmix; else plugin=pmi2; fi
export OMP_NUM_THREADS=$SLURM_CPUS_PER_TASK

srun --mpi=$plugin --cpus-per-task="$SLURM_CPUS_PER_TASK" python "$@"

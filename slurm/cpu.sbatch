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
#SBATCH --no-kill
set -eu
[ $# -gt 0 ] || set -- examples/train_numpy.py

exec hpcload launch -- python "$@"

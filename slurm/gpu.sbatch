#!/bin/bash
# Train with one rank a GPU. With hpcload's environment active:
#
#   sbatch [--ntasks-per-node=N --gres=gpu:N ...] slurm/gpu.sbatch [SCRIPT [ARGUMENT...]]
#
# Each rank sees all of its node's GPUs, as NCCL needs, and takes number world.local_rank.
#
#SBATCH --job-name=hpcload
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --gres=gpu:2
#SBATCH --cpus-per-task=4
#SBATCH --time=01:00:00
#SBATCH --signal=USR1@120
#SBATCH --no-kill
set -eu
[ $# -gt 0 ] || set -- examples/train_torch.py --cuda

exec hpcload launch -- python "$@"

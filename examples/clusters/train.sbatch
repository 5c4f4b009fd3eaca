#!/bin/bash
# Trains on every node of a Slurm job, with one rank for each GPU:
#
#   sbatch --gpus-per-node=8 train.sbatch train.py --lr 3e-4
#
# Submit it from the environment that has rankcall and torch. rankcall calls srun itself, and takes the nodes, the main
# address and a port from Slurm. Flags of `rankcall launch`, such as --config_file, go before the script.

#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --exclusive
#SBATCH --time=04:00:00

# Two minutes before the time limit, each rank gets SIGTERM and has 100 s to save.
#SBATCH --signal=TERM@120

exec rankcall launch --shutdown_timeout 100 --run_dir "runs/$SLURM_JOB_ID" "$@"

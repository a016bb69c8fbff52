#!/usr/bin/env bash
# Several machines: sbatch --nodes 8 train/slurm.sbatch CONFIG.yaml [key=value ...]
# Submit it with the environment active, from a folder that every node sees.
# A job that is requeued or submitted again goes on from its last checkpoint.
#SBATCH --job-name=ttt-train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
hosts=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
exec srun --kill-on-bad-exit=1 torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${PROCESSES:-gpu}" \
  --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "${hosts%%$'\n'*}:${PORT:-29500}" \
  -m ttt train "$@" --resume

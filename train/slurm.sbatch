#!/usr/bin/env bash
# Several machines: sbatch --nodes 8 train/slurm.sbatch CONFIG.yaml [key=value ...]
# Submit it with the environment active, from a folder that every node sees.
# On SIGTERM, which comes before a preemption and here 10 minutes before the time limit, the run saves and ends.
# A job that is requeued or submitted again goes on from there.
#SBATCH --job-name=ttt-train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --signal=TERM@600
#SBATCH --open-mode=append
set -euo pipefail
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT="${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-600}"  # seconds in which to save
hosts=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
exec srun --kill-on-bad-exit=1 torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${PROCESSES:-gpu}" \
  --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "${hosts%%$'\n'*}:${PORT:-29500}" \
  -m ttt train "$@" --resume

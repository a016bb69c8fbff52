#!/usr/bin/env bash
# Several nodes, which must all see the --out folder. A requeued job resumes.
#   sbatch --nodes 4 eval/slurm.sbatch ruler --config configs/eval/ruler-qwen3-4b.yaml
#SBATCH --job-name=ttt-eval
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --time=24:00:00
#SBATCH --requeue
set -euo pipefail
first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
exec srun --cpus-per-task "$SLURM_CPUS_PER_TASK" torchrun --nnodes "$SLURM_NNODES" --nproc-per-node gpu \
    --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "$first:${PORT:-29500}" -m -- ttt eval "$@"

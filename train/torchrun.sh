#!/usr/bin/env bash
# One machine: train/torchrun.sh CONFIG.yaml [key=value ...]
# PROCESSES is the number of ranks; by default, one for each GPU.
set -euo pipefail
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT="${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-600}"  # seconds in which to save after SIGTERM
exec torchrun --nnodes 1 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 \
  --nproc-per-node "${PROCESSES:-gpu}" -m ttt train "$@"

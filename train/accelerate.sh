#!/usr/bin/env bash
# One machine: train/accelerate.sh CONFIG.yaml [key=value ...]
# PROCESSES is the number of ranks; by default, one for each GPU. PORT must be free.
# accelerate only starts the processes. The recipe chooses the engine and the precision.
set -euo pipefail
exec accelerate launch --config_file "$(dirname "$0")/accelerate.yaml" --main_process_port "${PORT:-29500}" \
  --num_processes "${PROCESSES:-$(python -c 'import torch; print(torch.cuda.device_count())')}" -m ttt train "$@"

#!/usr/bin/env bash
# One process for each GPU of this machine, or $PROCESSES of them. The arguments are those of `ttt eval`:
#   eval/torchrun.sh ruler --config configs/eval/ruler-qwen3-4b.yaml
set -euo pipefail
exec torchrun --standalone --nproc-per-node "${PROCESSES:-gpu}" -m -- ttt eval "$@"

#!/usr/bin/env bash
# The same through accelerate, on the processes that `accelerate config` set up:
#   eval/accelerate.sh ruler --config configs/eval/ruler-qwen3-4b.yaml
set -euo pipefail
exec accelerate launch -m ttt eval "$@"

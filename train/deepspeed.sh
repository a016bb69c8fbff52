#!/usr/bin/env bash
# train/deepspeed.sh CONFIG.yaml [key=value ...]: ZeRO-3, unless you add engine=zero2.
# By default it takes every GPU of this machine. PROCESSES limits them, and HOSTFILE names several machines.
set -euo pipefail
exec deepspeed ${HOSTFILE:+--hostfile "$HOSTFILE"} ${PROCESSES:+--num_gpus "$PROCESSES"} \
  --master_port "${PORT:-29500}" --no_local_rank --module ttt train "${1:?Name a recipe.}" engine=zero3 "${@:2}"

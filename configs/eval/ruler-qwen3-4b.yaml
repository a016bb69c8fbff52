# The paper's RULER table for Qwen3-4B, from 4K to 128K. Give your trained checkpoint:
#   eval/torchrun.sh ruler --config configs/eval/ruler-qwen3-4b.yaml --model FOLDER
# For its baseline, add `--arms base` and another --out, with the checkpoint trained without fast weights.
model: checkpoints/qwen3-4b
arms: [learned, learned-off]
lengths: [4k, 8k, 16k, 32k, 64k, 128k]
samples: 500
seed: 42
chat: false  # ours: the checkpoint continues a base model
yarn: 4  # ours: 32K positions, stretched to 128K
out: results/ruler-qwen3-4b

# The 256K column of the paper's table for Qwen3-4B.
model: checkpoints/qwen3-4b
arms: [learned, learned-off]
lengths: [256k]
samples: 500
seed: 42
chat: false  # ours
yarn: 8  # ours: 32K positions, stretched to 256K
out: results/ruler-qwen3-4b-256k

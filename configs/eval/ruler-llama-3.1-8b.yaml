# RULER for LLaMA-3.1-8B after continued training. It has 128K positions of its own.
model: checkpoints/llama-3.1-8b
arms: [learned, learned-off]
lengths: [4k, 8k, 16k, 32k, 64k, 128k]  # ours
samples: 500
seed: 42
chat: false  # ours
out: results/ruler-llama-3.1-8b

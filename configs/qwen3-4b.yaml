# Continued training of Qwen3-4B, the model of the paper's main RULER table.
# Ours: we take the authors' recipe for Qwen3-8B unchanged.
extends: qwen3-8b.yaml
model:
  base: Qwen/Qwen3-4B-Base
  architecture: ../models/qwen3-4b.json

# Continued training of LLaMA-3.1-8B. The authors give it the same recipe as Qwen3-8B, where our values are marked.
extends: qwen3-8b.yaml
model:
  base: meta-llama/Llama-3.1-8B  # gated: run `hf auth login`
  architecture: ../models/llama-3.1-8b.json
  config: null  # it has the positions already

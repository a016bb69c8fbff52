# Fast weights and LoRA over a frozen Qwen3-1.7B on one 24 GB GPU: 131M tokens. Every value is ours.
mode: fast_weights
model:
  base: Qwen/Qwen3-1.7B-Base
  architecture: ../models/qwen3-1.7b.json
fast_weights:
  layers: [17, 20, 22, 25]
  chunk: 512
  target: input_embed
  init: fit
  fit_tokens: 524288
lora: {rank: 16, alpha: 32}
window: 1024
data:
  length: 16384
  min_length: 2048
  sources:
    - {hub: emozilla/pg19, streaming: true}

steps: 1000
batch_size: 8
learning_rate: 1e-4
weight_decay: 0

ranks: 1
precision: bf16
gradient_checkpointing: true
eval_every: 100
save_every: 100

# A test of the whole method that runs on a laptop. Every value is ours.
# Each row holds 8 new key and value pairs, 16 fillers, and the keys again. Through both layers attention
# reaches 6 tokens back, so only the fast weights can carry a value across the gap. A guess is right 1 in 64.
mode: scratch
model:
  architecture: ../models/tiny.json
  tokenizer: bytes
fast_weights:
  layers: [0]
  chunk: 16
  lr: 1.0
data:
  recall: {pairs: 8, gap: 16}
  held_out_rows: 512

steps: 400
batch_size: 32
micro_batch_size: 32
learning_rate: 3e-3
warmup: 0.05
precision: fp32
log_every: 50
eval_every: 200
save_every: 200

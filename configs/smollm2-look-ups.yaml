# Can the paper's rule learn to recall? Fast weights alone over a frozen SmolLM2-135M, trained on the answers to
# look-ups whose facts have left the window. It is sized for one core: a small window, upper layers.
# train/look_ups.py scores its checkpoint, which is of no use on other text, beside its rivals. Every value is ours.
mode: fast_weights
model:
  base: HuggingFaceTB/SmolLM2-135M
  architecture: ../models/smollm2-135m.json
fast_weights:
  layers: [24, 26, 27]
  chunk: 16
  lr: 0.3
  target: input_embed
window: 16
data:
  length: 1024
  held_out_rows: 6
  sources:
    - {look_ups: 4}

steps: 1300
batch_size: 1
learning_rate: 2e-3
warmup: 0.02
weight_decay: 0
precision: fp32
log_every: 10
eval_every: 0
save_every: 50

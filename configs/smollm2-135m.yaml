# Fast weights alone over a frozen SmolLM2-135M, started from the closed-form fit. Every value is ours.
# The sample text is only enough to try it. Name your own: data.sources=books/ data.held_out=another.txt
mode: fast_weights
model:
  base: HuggingFaceTB/SmolLM2-135M
  architecture: ../models/smollm2-135m.json
fast_weights:
  layers: [18, 21, 24, 27]
  chunk: 256
  target: input_embed
  init: fit
  fit_tokens: 40960
window: 256
data:
  length: 4096
  held_out_rows: 3
  sources: [../examples/book.txt]

steps: 6
batch_size: 1
learning_rate: 1e-5  # at 1e-4, a short run undoes the fit
warmup: 0.05
weight_decay: 0
log_every: 2

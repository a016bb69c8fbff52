# The paper's run from scratch, small enough for a laptop: bytes of four books, and a fifth held out. Every value is ours.
# Fetch the books first, with `ttt eval books`. Or name your own: data.sources=texts/ data.held_out=another.txt
mode: scratch
model:
  architecture: ../models/tiny-text.json
  tokenizer: bytes
fast_weights:
  layers: [1]
  chunk: 64
  lr: 0.3
  target: input_embed
data:
  length: 2048
  sources: [books]
  held_out: [books/news-from-nowhere.txt]
  held_out_rows: 32

steps: 500
batch_size: 2
micro_batch_size: 2
learning_rate: 4e-3
warmup: 0.05
precision: fp32
log_every: 50
eval_every: 250
save_every: 250

# The paper's run from scratch, small enough for a laptop: four books, and a fifth held out. Every value is ours.
# Fetch the books first, with `ttt eval books`. Or name your own: data.sources=texts/ data.held_out=another.txt
mode: scratch
model:
  architecture: ../models/tiny-text.json
  tokenizer: ../models/tiny-bpe
fast_weights:
  layers: [1]
  chunk: 64
  lr: 3
  target: input_embed
data:
  length: 1024
  sources:  # one source for each book, so that their rows take turns
    - books/great-expectations.txt
    - books/katrine.txt
    - books/log-school-house.txt
    - books/voyage-of-the-beagle.txt
  held_out: [books/news-from-nowhere.txt]
  held_out_rows: 32

steps: 400
batch_size: 4
micro_batch_size: 4
learning_rate: 3e-3
warmup: 0.1
precision: fp32
log_every: 50
eval_every: 200
save_every: 200

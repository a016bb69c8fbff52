# The paper's run from scratch, small enough for a laptop: four books, and a fifth held out. Every value is ours.
# Fetch the books first, with `ttt eval books`. Or name your own: data.sources=texts/ data.held_out=another.txt
mode: scratch
model:
  architecture: ../models/tiny-text.json
  tokenizer: HuggingFaceTB/SmolLM2-135M  # only its tokenizer
fast_weights:
  layers: [1]
  chunk: 64
  lr: 0.3
  target: input_embed
data:
  length: 1024
  sources:  # one source for each book, so that their rows take turns
    - books/great-expectations.txt
    - books/katrine.txt
    - books/log-school-house.txt
    - books/voyage-of-the-beagle.txt
  held_out: [books/news-from-nowhere.txt]
  held_out_rows: 8

steps: 240
batch_size: 2
micro_batch_size: 2
learning_rate: 1e-2
warmup: 0.1
precision: fp32
log_every: 20
eval_every: 120
save_every: 120

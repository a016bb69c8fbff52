# Continued training of Qwen3-8B by the recipe of the paper's authors: 21B tokens.
# "ours" marks each value that we did not have from them. So is every default that this file leaves alone.
mode: continued
model:
  base: Qwen/Qwen3-8B-Base  # ours: the base model, not the chat model
  architecture: ../models/qwen3-8b.json
  config:  # ours: room for the rows. Their released configs set no YaRN
    max_position_embeddings: 65536
    rope_parameters: {rope_type: yarn, factor: 2.0, original_max_position_embeddings: 32768}
fast_weights:
  layers: [0, 6, 12, 18, 24, 30]  # their list goes on to 36, which names no layer
  chunk: 4096
  lr: 3
  target: hidden_states  # their code's default
data:
  length: 65536
  min_length: 8192  # ours: two chunks
  sources:  # ours
    - {hub: emozilla/pg19, streaming: true, weight: 1}
    - {hub: HuggingFaceFW/fineweb-edu, subset: sample-100BT, streaming: true, weight: 1}

steps: 5000
batch_size: 64
micro_batch_size: 1  # ours
learning_rate: 5e-6
schedule: cosine
decay_ratio: 0.9
min_learning_rate: 1e-7  # ours: the default of VeOmni, whose `lr_decay_ratio` this is
warmup: 0.02
weight_decay: 0.1
max_grad_norm: 1.0

engine: fsdp2
ranks: 8  # ours: the fewest GPUs of 80 GB that it is sized for; it takes up to 64
precision: bf16
attention: auto  # FlashAttention, as theirs, where it is installed
gradient_checkpointing: true  # ours
eval_every: 250  # ours
save_every: 250  # ours

# The same model, rows and schedule with no fast weights. qwen3-8b.yaml marks the values that are ours.
extends: llama-3.1-8b.yaml
fast_weights: null

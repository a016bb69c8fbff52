# The same model, rows and schedule with no fast weights. qwen3-8b.yaml marks the values that are ours.
extends: qwen3-8b.yaml
fast_weights: null

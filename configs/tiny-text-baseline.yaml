# The same model, rows and schedule with no fast weights.
extends: tiny-text.yaml
fast_weights: null

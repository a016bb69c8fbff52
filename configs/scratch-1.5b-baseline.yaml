# The same model, rows and schedule with no fast weights. The other recipe marks the values that are ours.
extends: scratch-1.5b.yaml
fast_weights: null

# The same model, rows and schedule with no fast weights. The other recipe marks the values that are ours.
extends: scratch-500m.yaml
fast_weights: null

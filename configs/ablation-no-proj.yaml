# The paper's ablation of the projection. Compare with scratch-500m.yaml.
# Ours: running it on that recipe, and the value below.
extends: scratch-500m.yaml
fast_weights:
  proj: false

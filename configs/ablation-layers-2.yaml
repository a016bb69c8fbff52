# The paper's ablation of the number of adapted layers. Compare with scratch-500m.yaml.
# Ours: running it on that recipe, and the value below.
extends: scratch-500m.yaml
fast_weights:
  layers: [0, 12]

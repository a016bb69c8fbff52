# The paper's ablation of the convolution. Compare with scratch-500m.yaml.
# Ours: running it on that recipe, and the value below.
extends: scratch-500m.yaml
fast_weights:
  conv: false  # a token's value comes from its own target alone

# The paper's 1.5B model from scratch, on 60B tokens. The 500M recipe marks the values that are ours.
extends: scratch-500m.yaml
model:
  architecture: ../models/swa-1.5b.json

steps: 28611  # 60B tokens
batch_size: 64  # ours
learning_rate: 3e-4

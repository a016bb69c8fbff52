# The same model, rows and schedule with the rule of TTT-NTP.
extends: tiny-text.yaml
fast_weights:
  rule: ntp
  lr: 0.1
  target: null

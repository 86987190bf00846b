name: digits
seed: 1
data:
  source: digits
  modality: image
  label: null
  protocol: realistic
  test_share: 0.2
  validation_share: 0.1
  limit: null
image:
  size:
  - 8
  - 8
  channels: 1
  range:
  - 0.0
  - 255.0
  dead_zone: 0.0
  shift: 0
threat:
  epsilon: 0.1
  norm: linf
  range: null
  columns: null
  edits:
  - swap
  - character
pool:
  n: 1
  k: 1
  architectures:
  - mobilenet
  members: []
  baseline: null
  keyed: true
  shared_encoder: false
training:
  method: plain
  effort: 1.0
  epochs: 6
  batch_size: 64
  optimizer: adamw
  learning_rate: 0.003
  weight_decay: 0.02
  attack_steps: 3
  ramp: 0.2
  overshoot: 1.0
  clean_weight: 0.0
  beta: 3.0
  balance: 0.0
audit:
  effort: standard
  samples: 20
  balanced: false
  benign: null
  all_k: false
export:
  to: null
rotation:
  replace: 2
  tolerance: null
  keep: 3

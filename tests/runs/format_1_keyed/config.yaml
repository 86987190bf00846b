name: pictures
seed: 1
data:
  source: pictures
  modality: image
  label: null
  protocol: realistic
  test_share: 0.2
  validation_share: 0.1
  limit: null
  classes: null
  partition: null
  partition_column: null
  partition_sources: null
image:
  size:
  - 4
  - 4
  channels: 3
  range:
  - 0.0
  - 255.0
  dead_zone: 0.0
  shift: 0
threat:
  epsilon: 0.01568627450980392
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
  - lenet5
  members: []
  baseline: null
  keyed: true
  shared_encoder: false
training:
  method: plain
  effort: 1.0
  epochs: 150
  batch_size: 16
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
  effort: quick
  samples: 16
  balanced: false
  benign: null
  all_k: false
poisoning:
  attacks:
  - flip
  - flip-random
  - collision
  share: 0.5
  targets: 10
  poisons: null
  budget: null
  steps: 40
export:
  to: null
rotation:
  replace: 2
  tolerance: null
  keep: 3

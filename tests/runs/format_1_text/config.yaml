name: reviews
seed: 1
data:
  source: reviews.csv
  modality: text
  label: label
  protocol: realistic
  test_share: 0.2
  validation_share: 0.1
  limit: null
  classes: null
  partition: null
  partition_column: null
  partition_sources: null
text:
  column: text
  vocabulary: 20000
  min_count: 3
  width: 4
  length: null
  sparsity: 12.0
threat:
  epsilon: 1.0
  norm: linf
  range: null
  columns: null
  edits:
  - swap
  - character
pool:
  n: 2
  k: 1
  architectures:
  - bag
  members: []
  baseline: null
  keyed: false
  shared_encoder: false
training:
  method: plain
  effort: 1.0
  epochs: 10
  batch_size: 16
  optimizer: adamw
  learning_rate: 0.01
  weight_decay: 0.02
  attack_steps: 3
  ramp: 0.2
  overshoot: 1.0
  clean_weight: 0.83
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

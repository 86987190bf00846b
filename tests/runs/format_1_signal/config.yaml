name: records
seed: 1
data:
  source: records
  modality: signal
  label: null
  protocol: realistic
  test_share: 0.2
  validation_share: 0.1
  limit: null
  classes: null
  partition: null
  partition_column: null
  partition_sources: null
signal:
  shape:
  - 32
  - 1
  ecg: true
  rate: 60.0
  leads:
  - II
  annotator: null
  classes: null
  patient: null
  highpass: 0.6
  gain: 0.6
  stretch: 0.25
threat:
  epsilon: 0.1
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
  - gru
  members: []
  baseline: null
  keyed: false
  shared_encoder: false
training:
  method: plain
  effort: 1.0
  epochs: 30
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

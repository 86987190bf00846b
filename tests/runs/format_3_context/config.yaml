name: records
seed: 1
data:
  source: records
  modality: signal
  label: null
  check_labels: true
  group: null
  split: null
  time: null
  test: null
  protocol: realistic
  test_share: 0.2
  validation_share: 0.2
  limit: null
  classes: null
  partition: null
  partition_column: null
  partition_sources: null
signal:
  shape:
  - 45
  - 3
  ecg: true
  context: true
  jitter: 0.008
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
  max_columns: null
  relations: []
  benign_attacks: null
  edits:
  - swap
  - character
  - invisible
  - lookalike
  - spacing
  - append
pool:
  n: 3
  k: 3
  architectures:
  - mlp
  members: []
  baseline: null
  start: null
  backbone: null
  split: null
  runoff: false
  keyed: false
  shared_encoder: false
training:
  method: plain
  effort: 1.0
  epochs: 20
  batch_size: 16
  optimizer: adamw
  momentum: 0.0
  learning_rate: 0.02
  weight_decay: 0.02
  attack_steps: 2
  noise: 2.0
  ramp: 0.2
  overshoot: 1.0
  clean_weight: 0.0
  give_up: 0.0
  beta: 3.0
  averaging: 0.0
  skip_learnt: 0.0
  balance: 0.6
decision:
  false_alarms: null
  review: null
audit:
  effort: quick
  samples: 8
  balanced: true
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
  outputs: []
rotation:
  replace: 2
  tolerance: null
  keep: 3

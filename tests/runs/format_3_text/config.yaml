name: messages
seed: 1
data:
  source: messages.csv
  modality: text
  label: label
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
text:
  column: text
  ngrams: 200
  longest: 8
  spaces: false
  places: 16
  vocabulary: 20000
  min_count: 3
  width: 16
  length: null
  sparsity: 12.0
threat:
  epsilon: 1.0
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
  - ngrams
  members: []
  baseline: null
  start: null
  backbone: null
  split: null
  runoff: false
  keyed: false
  shared_encoder: false
training:
  method: pgd
  effort: 1.0
  epochs: 8
  batch_size: 16
  optimizer: adamw
  momentum: 0.0
  learning_rate: 0.02
  weight_decay: 0.02
  attack_steps: 3
  noise: 2.0
  ramp: 0.0
  overshoot: 1.0
  clean_weight: 0.7
  give_up: 1.0
  beta: 3.0
  averaging: 0.0
  skip_learnt: 0.0
  balance: 0.0
decision:
  false_alarms: null
  review: null
audit:
  effort: quick
  samples: 8
  balanced: false
  benign: ham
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

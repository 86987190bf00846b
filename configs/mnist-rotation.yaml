# One MNIST network, hardened against turns and shifts.
data:
  source: mnist
  validation_share: 0.0833
threat:
  rotation: 30
  shift: 3
pool:
  n: 1
  k: 1
  architectures: [global_max]
training:
  epochs: 7
  batch_size: 128
  optimizer: muon
  learning_rate: 0.003
  weight_decay: 0.05
  attack_steps: 5
  ramp: 0.02
  overshoot: 1.15
  skip_learnt: 0.85
audit:
  samples: 1000

# MNIST with a proof against pixels that take any value: each member reads its own 13 or so.
data:
  source: mnist
  validation_share: 0.04
threat:
  norm: l0
  epsilon: 8
pool:
  split: features
  n: 60
  k: 60
  runoff: true
  architectures: [mlp]
training:
  method: plain
  epochs: 3
  batch_size: 256
  learning_rate: 0.01
audit:
  effort: quick
  samples: 100

# MNIST with a proof against a few pixels that take any value.
# Each member reads its own 19 or so.
data:
  source: mnist
  validation_share: 0.04
threat:
  norm: l0
  epsilon: 8
pool:
  split: features
  n: 42
  k: 42
  runoff: true
  architectures: [mlp]
training:
  method: plain
  epochs: 6
  batch_size: 256
  learning_rate: 0.01
audit:
  effort: quick
  samples: 100

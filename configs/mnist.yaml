# Handwritten digits, hardened against changes of 0.3 to every pixel.
data:
  source: mnist
  validation_share: 0.0833
image:
  dead_zone: 0.3
  shift: 1
threat:
  epsilon: 0.3
pool:
  n: 5
  k: 3
  architectures: [strided_wide, strided_deep, strided, patches, pooled]
training:
  epochs: 4
  batch_size: 100
  learning_rate: 0.004
  attack_steps: 2
  skip_learnt: 0.8
audit:
  samples: 1000

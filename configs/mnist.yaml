# The recommended defense for MNIST.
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
  epochs: 6
  batch_size: 100
audit:
  samples: 1000

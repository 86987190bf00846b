# MNIST with a proof against poisoned training data.
# Each of 70 members sees its own 70th of the images.
# The members are not hardened, so this pool does not hold against changed inputs.
data:
  source: mnist
  validation_share: 0.05
  partition: sample
  classes: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
image:
  size: [28, 28]
  channels: 1
  range: [0, 255]
  shift: 2
threat:
  epsilon: 0.1
pool:
  n: 70
  k: 70
  runoff: true
  architectures: [strided]
training:
  method: plain
  epochs: 50
  learning_rate: 0.005
audit:
  effort: quick
  samples: 100

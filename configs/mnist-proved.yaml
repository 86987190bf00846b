# MNIST with a proof against small changes to every pixel.
# All the training time goes to one network; --set pool.n=3 --set pool.k=3 makes it a pool.
data:
  source: mnist
  validation_share: 0.04
threat:
  epsilon: 0.3
pool:
  n: 1
  k: 1
  architectures: [thresholded]
training:
  method: interval
  epochs: 45
  batch_size: 100
  learning_rate: 0.003
  weight_decay: 0
  ramp: 0.1
  clean_weight: 0.15
  give_up: 0.4
  skip_learnt: 0.75
audit:
  samples: 10000

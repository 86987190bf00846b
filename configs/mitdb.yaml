# ECG heartbeats in five classes, tested on patients that no member has seen.
# The settings were chosen by cross-validation over the patients of DS1.
data:
  source: mitdb
threat:
  epsilon: 0.1
pool:
  n: 5
  k: 3
  architectures: [cnn, cnn_wide, mlp, cnn_deep, resnet]
training:
  epochs: 3
  batch_size: 128
  learning_rate: 0.005
  attack_steps: 2
  balance: 0.6
audit:
  samples: 1000
  balanced: true
  benign: N

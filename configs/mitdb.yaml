# The recommended defense for MIT-BIH: five AAMI classes, tested on patients that no member has seen.
data:
  source: mitdb
threat:
  epsilon: 0.1
pool:
  n: 5
  k: 3
  architectures: [cnn, cnn_wide, mlp, cnn_deep, resnet]
training:
  epochs: 4
  batch_size: 128
  attack_steps: 2
  balance: 0.8
audit:
  balanced: true
  benign: N

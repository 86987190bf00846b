# The HybridMTD paper's pool for ECG heartbeats. Not hardened.
# From "HybridMTD" by Tahayori, Saad, Mamun and Samet: 4 of 10 plainly trained architectures vote.
# Beats are split at random, so the test patients are the training patients.
# The paper gives no filter, window, layer sizes or training settings; these are ours.
data:
  source: mitdb
  protocol: paper
signal:
  context: false
  gain: 0
  stretch: 0
threat:
  epsilon: 0.1
pool:
  n: 10
  k: 4
  architectures: [cnn, cnn_deep, cnn_wide, resnet, dilated, multiscale, mlp, mlp_deep, lstm, gru]
training:
  method: plain
  epochs: 4
  batch_size: 128
  learning_rate: 0.008
  balance: 0

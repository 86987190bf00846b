# The HybridMTD paper's pool for MNIST. Not hardened.
# From "HybridMTD" by Tahayori, Saad, Mamun and Samet: 4 of 10 plainly trained architectures vote.
# The paper gives no layer sizes or training settings; these are ours.
data:
  source: mnist
  protocol: paper
  validation_share: 0.0833
threat:
  epsilon: 0.1
pool:
  n: 10
  k: 4
  architectures: [cnn, cnn_deep, cnn_wide, lenet5, mobilenet, mlp, mlp_deep, rnn, lstm, gru]
training:
  method: plain
  epochs: 5
  batch_size: 128

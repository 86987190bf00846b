# The HybridMTD paper's pool for tweets. Not hardened.
# From "HybridMTD" by Tahayori, Saad, Mamun and Samet: 4 of 10 plainly trained architectures vote on one embedding.
# The paper gives no embedding, layer sizes or training settings; these are ours.
data:
  source: twitter
  protocol: paper
threat:
  epsilon: 1
  edits: [swap, character]
pool:
  n: 10
  k: 4
  architectures: [bag, bag_deep, word_mlp, attention, cnn, cnn_deep, cnn_wide, rnn, lstm, gru]
  shared_encoder: true
training:
  method: plain
  epochs: 3
  learning_rate: 0.005
  balance: 0

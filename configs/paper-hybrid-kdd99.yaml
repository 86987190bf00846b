# The HybridMTD paper's pool for network intrusions. Not hardened.
# From "HybridMTD" by Tahayori, Saad, Mamun and Samet: 4 of 10 plainly trained architectures vote.
# The paper gives no layer sizes, training settings or budget; these are ours.
# Its random split puts copies of most test rows into training, which flatters any model.
data:
  source: kdd99
  protocol: paper
threat:
  epsilon: 0.1
  max_columns: all
  benign_attacks: true
pool:
  n: 10
  k: 4
  architectures: [mlp, mlp_deep, mlp_wide, residual, gated, cross, binned, cnn, lstm, gru]
  shared_encoder: true
training:
  method: plain
  epochs: 3
  batch_size: 512
  learning_rate: 0.006
  balance: 0.2
audit:
  benign: normal

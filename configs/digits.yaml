# Bundled 8x8 digits: a hardened pool in a minute or two, with no download.
data:
  source: digits
threat:
  epsilon: 0.1
pool:
  n: 5
  k: 3
  architectures: [strided, strided_deep, pooled, strided_wide, patches]
training:
  epochs: 25
  learning_rate: 0.005
  attack_steps: 1
  overshoot: 1.15
  skip_learnt: 0.7

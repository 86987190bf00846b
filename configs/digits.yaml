# scikit-learn's bundled 8x8 digits: a hardened pool in about two minutes, with no download.
data:
  source: digits
threat:
  epsilon: 0.1
pool:
  n: 5
  k: 3
  architectures: [strided, strided_deep, pooled, strided_wide, patches]
training:
  epochs: 40

# Phishing URLs, with a proof against a few columns that take any value.
# Each member reads its own columns.
data:
  source: url-phishing
threat:
  norm: l0
  epsilon: 1
pool:
  split: features
  n: 7
  k: 7
  architectures: [binned]
training:
  method: plain
audit:
  samples: 1000

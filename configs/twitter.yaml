# The tweets, hardened against one word swap or typo in each. Single words decide their labels, so members read words.
data:
  source: twitter
threat:
  epsilon: 1
  edits: [swap, character]
pool:
  n: 5
  k: 3
  architectures: [bag, bag_wide, bag_deep, bag_gated, bag_skip]
training:
  epochs: 7
  batch_size: 128
  learning_rate: 0.01
  clean_weight: 0.83
audit:
  samples: 1000

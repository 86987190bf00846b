# Tweets, hardened against one word swap or typo in each.
# Single words decide their labels, so members see spaces.
data:
  source: twitter
text:
  spaces: true
  places: 16
threat:
  epsilon: 1
  edits: [swap, character]
training:
  epochs: 3
  clean_weight: 0.18
  learning_rate: 0.01
audit:
  samples: 1000

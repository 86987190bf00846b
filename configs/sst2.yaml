# Sentences from film reviews: hardened against one character edit, under any disguise.
data:
  source: sst2
threat:
  epsilon: 1
  edits: [character, invisible, lookalike, spacing]
training:
  epochs: 2
  clean_weight: 0.02
  learning_rate: 0.007
audit:
  samples: 1000

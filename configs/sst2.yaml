# Sentences from film reviews, hardened against one character edit.
# Invisible characters, look-alikes and spacing are allowed on top.
data:
  source: sst2
threat:
  epsilon: 1
  edits: [character, invisible, lookalike, spacing]
training:
  epochs: 2
  clean_weight: 0.0
  learning_rate: 0.006
audit:
  samples: 2000

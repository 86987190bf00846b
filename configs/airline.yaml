# Tweets to airlines, in three classes, hardened against one character edit.
# Invisible characters, look-alikes and spacing are allowed on top.
data:
  source: airline
threat:
  epsilon: 1
  edits: [character, invisible, lookalike, spacing]
training:
  epochs: 1
  learning_rate: 0.009
  clean_weight: 0.2
audit:
  samples: 1000

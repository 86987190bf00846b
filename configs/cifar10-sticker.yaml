# Small colour photographs, with a proof against a sticker of 5 by 5 pixels.
# One network votes from behind 20 masks.
data:
  source: cifar10
  validation_share: 0.02
threat:
  sticker: 5
pool:
  split: masks
  architectures: [residual]
image:
  shift: 2
  flip: true
training:
  method: plain
  optimizer: muon
  learning_rate: 0.005
  weight_decay: 0.1
  batch_size: 128
  epochs: 38
  ramp: 0.5
  averaging: 0.05
audit:
  effort: quick
  samples: 100

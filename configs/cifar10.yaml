# Small colour photographs, hardened against small pixel changes.
# The recipe that any folder of colour images gets, for twice as long; --train-effort scales it.
data:
  source: cifar10
  validation_share: 0.02
threat:
  epsilon: 8/255
pool:
  n: 5
  k: 3
  architectures: [residual]
  backbone: stage_3
image:
  shift: 2
  flip: true
training:
  method: n-fgsm
  noise: 1
  optimizer: muon
  learning_rate: 0.004
  weight_decay: 0.05
  batch_size: 128
  epochs: 28
  averaging: 0.05

# The XOR paper's networks behind secret keys. Not hardened.
# From "Adversarial Attacks Neutralization via Data Set Randomization" by Rabhi and Di Pietro:
# its CNN (Table II) and training settings (Table III), behind r = 2 secret keys, with one member drawn for each input.
data:
  source: mnist
  protocol: paper
  validation_share: 0.0833
threat:
  epsilon: 0.3
pool:
  n: 2
  k: 1
  architectures: [xor_cnn]
  keyed: true
training:
  method: plain
  optimizer: sgd
  learning_rate: 0.01
  # Not in Table III. It is what Carlini and Wagner, whose network this is, trained with.
  momentum: 0.9
  batch_size: 128
  epochs: 10

"""The defense itself: the keyed layer, the voting model and the exact odds of a vote."""

# First, so that the layers are registered before any module of this package is half imported.
import keras

from mtd_tf.core.errors import InputError, unusable_keras

if _problem := unusable_keras(keras):
    raise InputError(_problem)

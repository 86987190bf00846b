import struct

import tensorflow as tf


def png_header(width, height):
    return b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + struct.pack(">II", width, height) + bytes(20)


def save_adder(path, amount, also=lambda: None):
    def add(x):
        also()
        return {"sum": x + module.amount}

    module = tf.Module()
    module.amount = tf.Variable(float(amount))
    tf.saved_model.save(
        module, str(path), tf.function(add, input_signature=[tf.TensorSpec([None])], autograph=False)
    )

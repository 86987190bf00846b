"""A foreign SavedModel is loaded only if all that it can run is pure."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from mtd_tf import InputError
from mtd_tf.core.saved_models import refuse_impure
from mtd_tf.modalities.model_files import load_model

EFFECTS = {
    "Save": lambda x, file: tf.raw_ops.Save(filename=file, tensor_names=["x"], data=[x]),
    "SaveV2": lambda x, file: tf.raw_ops.SaveV2(
        prefix=file, tensor_names=["x"], shape_and_slices=[""], tensors=[x]
    ),
    "RestoreV2": lambda x, file: tf.raw_ops.RestoreV2(
        prefix=file, tensor_names=["x"], shape_and_slices=[""], dtypes=[tf.float32]
    ),
    "WriteFile": lambda x, file: tf.io.write_file(file, "text"),
    "DebugIdentityV2": lambda x, file: tf.raw_ops.DebugIdentityV2(input=x),
}


def saved(folder, effect=lambda x, file: None):
    module = tf.Module()
    module.weight = tf.Variable([1.0, 2.0])

    @tf.function(input_signature=[tf.TensorSpec((None, 2))], autograph=False)
    def serve(x):
        effect(x, str(folder / "touched"))
        return x * module.weight

    module.serve = serve
    tf.saved_model.save(module, str(folder), signatures=serve)
    return folder


@pytest.mark.parametrize("op", EFFECTS)
def test_an_impure_op_is_refused(op, tmp_path):
    with pytest.raises(InputError, match=f"touch files: {op}\\."):
        refuse_impure(saved(tmp_path, EFFECTS[op]))


@pytest.mark.parametrize("way", ["restore", "signature", "object"])
def test_the_saver_is_refused_once_something_else_leads_into_it(way, tmp_path):
    file = saved(tmp_path) / "saved_model.pb"
    refuse_impure(tmp_path)
    model = SavedModel.FromString(file.read_bytes())
    meta = model.meta_graphs[0]
    if way == "restore":
        meta.saver_def.restore_op_name = meta.saver_def.save_tensor_name
    elif way == "signature":
        meta.signature_def["serving_default"].outputs["output_0"].name = meta.saver_def.save_tensor_name
    else:
        names = [function.signature.name for function in meta.graph_def.library.function]
        meta.object_graph_def.concrete_functions.get_or_create(next(n for n in names if "traced_save" in n))
    file.write_bytes(model.SerializeToString())
    with pytest.raises(InputError, match="SaveV2"):
        refuse_impure(tmp_path)


def test_an_ordinary_keras_export_passes(tmp_path):
    text, image = keras.Input((1,), dtype="string"), keras.Input((8, 8, 3))
    words = layers.Embedding(9, 4, mask_zero=True)(layers.TextVectorization(vocabulary=["a", "b"])(text))
    words = layers.LSTM(2)(layers.LayerNormalization()(layers.MultiHeadAttention(1, 2)(words, words)))
    seen = layers.SeparableConv2D(2, 3, activation="gelu")(layers.RandomFlip()(layers.Resizing(6, 6)(image)))
    seen = layers.GlobalMaxPool2D()(layers.Dropout(0.1)(layers.BatchNormalization()(seen)))
    keras.Model([text, image], layers.Dense(2, "softmax")(layers.Concatenate()([words, seen]))).export(
        tmp_path
    )
    refuse_impure(tmp_path)


def test_a_saved_model_inside_a_keras_file_is_inspected_too(tmp_path):
    x = keras.Input((2,))
    keras.Model(x, layers.TFSMLayer(str(saved(tmp_path / "inner")))(x)).save(tmp_path / "model.keras")
    assert np.array(load_model(tmp_path / "model.keras")(np.ones((1, 2), "float32"))).tolist() == [[1, 2]]
    saved(tmp_path / "inner", EFFECTS["SaveV2"])
    with pytest.raises(InputError, match="SaveV2"):
        load_model(tmp_path / "model.keras")

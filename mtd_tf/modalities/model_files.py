"""Opens a user's `.keras` file."""

import zipfile
from importlib import import_module
from pathlib import Path

import h5py
import keras

from mtd_tf.core.errors import FROM_KERAS_2, InputError
from mtd_tf.modalities.catalog import MODALITIES
from mtd_tf.training.model_files import read_model

_SAVE = "save it with model.save('model.keras')"


def load_model(path: Path) -> keras.Model:
    """Loads a `.keras` file of Keras 3 in safe mode, with the layers of every modality."""
    if not path.is_file():
        raise InputError(f"There is no model file {path}.")
    if path.name.lower().endswith(".weights.h5"):
        raise InputError(f"{path} holds weights alone. Build the model, call load_weights, and {_SAVE}.")
    if path.suffix.lower() in (".h5", ".hdf5") or h5py.is_hdf5(path):
        raise InputError(
            f"{path} is an HDF5 file, and loading one can run code. If you trust it, copy it to old.h5 and convert "
            "it in Python: keras.models.load_model('old.h5', compile=False).save('model.keras'). "
            f"If Keras 3 cannot read it: {FROM_KERAS_2}"
        )
    # Keras would open any other name as HDF5.
    if path.suffix != ".keras" or not zipfile.is_zipfile(path):
        raise InputError(f"{path} is not a .keras file. Load the model in Python, and {_SAVE}.")
    for module in filter(None, (modality.layers for modality in MODALITIES.values())):
        import_module(module)
    with path.open("rb") as file:
        return read_model(file, str(path))

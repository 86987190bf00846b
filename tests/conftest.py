import os
from pathlib import Path

import pytest

from mtd_tf.training.workers import quiet_tensorflow

quiet_tensorflow()


@pytest.fixture(scope="session")
def real_data():
    """The folder of real data sets. Tests that need it are skipped without it."""
    folder = os.environ.get("MTD_TF_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("MTD_TF_DATA is not set")
    return Path(folder)

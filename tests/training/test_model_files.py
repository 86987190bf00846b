import shutil
import tempfile

import numpy as np

import mtd_tf
from mtd_tf.modalities.model_files import load_model
from mtd_tf.training.model_files import from_bytes, to_bytes


def test_a_saved_pool_keeps_its_threshold_when_a_command_loads_it(plain_members, digits, tmp_path):
    pool = mtd_tf.RandomSubsetVotingModel(plain_members[:2], 1).calibrated(
        *digits[1], benign=0, false_alarms=0.2
    )
    pool.save(tmp_path / "pool.keras")
    assert load_model(tmp_path / "pool.keras").decision == pool.decision


def test_a_members_keys_pass_through_no_temporary_file(keyed_members, digits, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(shutil, "rmtree", lambda *_, **__: None)  # As after a kill, nothing is cleared away.
    copy, x = from_bytes(to_bytes(keyed_members[0])), digits[1][0][:5]
    np.testing.assert_array_equal(copy(x), keyed_members[0](x))
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]

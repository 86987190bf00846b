import mtd_tf
from mtd_tf.training.model_files import load_model


def test_a_saved_pool_keeps_its_threshold_when_a_command_loads_it(plain_members, digits, tmp_path):
    pool = mtd_tf.RandomSubsetVotingModel(plain_members[:2], 1).calibrated(
        *digits[1], benign=0, false_alarms=0.2
    )
    pool.save(tmp_path / "pool.keras")
    assert load_model(tmp_path / "pool.keras").decision == pool.decision

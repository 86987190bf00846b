import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="The processes are forked")
def test_two_devices_and_two_workers_reach_the_accuracy_of_one(digits):
    script = Path(__file__).with_name("distributed_fit.py")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=1000)
    assert done.returncode == 0, done.stderr
    one, mirrored, first, second = found = json.loads(done.stdout)
    assert [each["replicas"] for each in found] == [1, 2, 2, 2]
    assert first == second

    def accuracies(kernel, bias):
        """Clean, and the exact worst case of a linear model at 0.1, on digits that were not trained on."""
        (x, y), kernel, bias = digits[1], np.array(kernel), np.array(bias)
        x = x.reshape(-1, 64, 1) / 255
        leads = kernel.T[y][..., None] - kernel
        worst = np.clip(x - 0.1 * np.sign(leads), 0, 1)
        return [((z * leads).sum(1) + bias[y, None] - bias >= 0).all(1).mean() for z in (x, worst)]

    alone = accuracies(*one["hardened"]["weights"])
    assert alone[0] > 0.7
    for several in (mirrored, first):
        assert accuracies(*several["hardened"]["weights"]) == pytest.approx(alone, abs=0.03)
        assert several["hardened"]["loss"] == pytest.approx(one["hardened"]["loss"], rel=0.05)
        for weight, wanted in zip(several["pool"]["weights"], one["pool"]["weights"], strict=True):
            np.testing.assert_allclose(weight, wanted, atol=0.02)

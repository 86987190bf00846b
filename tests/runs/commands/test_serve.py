import shutil

import pytest

import mtd_tf
from benchmarks.serve_soak import call, clients, connect, wait_for
from mtd_tf.serving.instructions import instructions


@pytest.mark.usefixtures("quickly", "one_signature")
def test_eight_clients_lose_no_request_through_a_rotation_a_rollback_and_a_damaged_version(
    small_run, tmp_path
):
    base = mtd_tf.publish(small_run, to=tmp_path / "live").parent
    assert f"Serve it: mtd-tf serve {base}\n" in instructions(base / "1")
    request = (base / "request.json").read_bytes()
    with mtd_tf.serve(small_run, port=0) as server:

        def under_full_load(*status):
            with clients(server.port, request, pause=0.05) as many:
                wait_for(server.port, *status)
            assert "failed" not in many

        # Requests share Python's lock with the rotation, so most come while the server switches.
        with clients(server.port, request, pause=1) as counts:
            mtd_tf.rotate(
                small_run,
                jobs=1,
                force=True,
                overrides={"rotation.tolerance": 1, "rotation.replace": 1, "audit.samples": 8},
            )
            under_full_load(2)
            mtd_tf.rollback(small_run)
            under_full_load(3)
            (base / "4").mkdir()
            under_full_load(4, "END")
        assert counts.keys() == {"good", "malformed"}
        shutil.rmtree(base / "3")
        wait_for(server.port, None)
        with connect(server.port) as connection:
            assert call(connection, "pool:predict", request)[0] == 404


@pytest.mark.usefixtures("empty_exports")
def test_a_run_that_cannot_be_rotated_is_refused_up_front(small_run, cli):
    base = mtd_tf.publish(small_run).parent
    next(small_run.glob("members/0*.keras")).unlink()
    for path, cause in ((base, "it is not a run folder"), (small_run, "is missing or damaged")):
        result = cli("serve", path, "--on-probing", "rotate", "--port", 0)
        assert result.exit_code == 2 and "cannot be rotated" in result.stderr and cause in result.stderr

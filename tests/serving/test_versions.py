import os
import struct
from pathlib import Path

import pytest
import yaml

from mtd_tf import InputError
from mtd_tf.core.saved_models import version_numbers
from mtd_tf.serving.instructions import IMAGE, NO_GRPC_PORT
from mtd_tf.serving.versions import add_version

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="Only root can give files away")


def add(base, *names):
    def write(folder):
        (folder / "variables").mkdir(mode=0o700)
        for name in ("saved_model.pb", *names):
            (folder / name).touch(mode=0o600)

    return add_version(base, write, lambda number: None, 0)


def everything(version):
    return [version, *version.rglob("*")]


def test_a_first_version_is_private_and_later_ones_are_as_open_as_the_one_before(tmp_path):
    first = add(tmp_path)
    assert first.stat().st_mode & 0o077 == 0
    for path in everything(first):
        path.chmod(0o750 if path.is_dir() else 0o640)
    second = add(tmp_path, "variables/new")
    assert {(path.is_dir(), path.stat().st_mode & 0o777) for path in everything(second)} == {
        (True, 0o750),
        (False, 0o640),
    }


@as_root
def test_the_owner_and_group_carry_over_or_nothing_is_published(tmp_path, monkeypatch):
    for path in everything(add(tmp_path)):
        os.chown(path, 1234, 5678)
    assert {(path.stat().st_uid, path.stat().st_gid) for path in everything(add(tmp_path))} == {(1234, 5678)}

    def not_permitted(*_):
        raise PermissionError

    monkeypatch.setattr(os, "chown", not_permitted)
    with pytest.raises(InputError, match="through a group"):
        add(tmp_path)
    assert version_numbers(tmp_path) == [1, 2]


def test_an_access_list_carries_over(tmp_path):
    # As `setfacl -m u:1234:rx` stores it: owner, that user, group, mask, others.
    entries = [(1, 7, -1), (2, 5, 1234), (4, 0, -1), (16, 5, -1), (32, 0, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    try:
        os.setxattr(add(tmp_path), "system.posix_acl_access", acl)
    except (AttributeError, OSError):
        pytest.skip("This file system has no POSIX access lists")
    assert os.getxattr(add(tmp_path), "system.posix_acl_access") == acl


def test_the_compose_file_starts_the_server_as_the_printed_command_does():
    compose = yaml.safe_load((Path(__file__).parents[2] / "deploy" / "compose.yaml").read_text())
    service = compose["services"]["pool"]
    assert service["image"].replace("${TF_SERVING_TAG:-", "").rstrip("}") == IMAGE
    assert set(NO_GRPC_PORT) <= set(service["command"])

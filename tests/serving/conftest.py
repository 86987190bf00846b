import pytest

import mtd_tf


@pytest.fixture(scope="session")
def exported_digits(plain_members, tmp_path_factory):
    """A folder whose one version serves `plain_members[0]`."""
    return mtd_tf.export(plain_members[0], tmp_path_factory.mktemp("base"), list("abcdefghié")).parent

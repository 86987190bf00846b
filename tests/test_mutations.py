import pytest

from tests.mutations import BUGS, ROOT, places


@pytest.mark.parametrize("bug", BUGS, ids=lambda bug: bug.name)
def test_each_deliberate_bug_still_fits_the_source_and_names_a_test(bug):
    found, (test_file, *words) = places(bug), bug.test.split()
    assert len(found) == 1, "The source has changed: update this bug in tests/mutations.py"
    compile(found[0].read_text("utf-8").replace(bug.right, bug.wrong), found[0], "exec")
    tests = (ROOT / "tests" / test_file).read_text("utf-8")
    assert all(word in tests for word in words)

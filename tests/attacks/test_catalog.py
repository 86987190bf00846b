"""Finding attacks: by class, by name, and by the role that they declare."""

from dataclasses import dataclass, replace

import pytest

from mtd_tf.attacks import catalog
from mtd_tf.attacks.base import EFFORTS
from mtd_tf.measuring import plans
from mtd_tf.modalities.signal import SIGNAL
from tests.attacks.test_early_stops import target


@dataclass(frozen=True, kw_only=True)
class Shake(catalog.Noise):
    name = "shake"


@pytest.fixture
def declared(monkeypatch):
    """Another package's modality declares `Shake`."""
    monkeypatch.setattr(catalog.ATTACKS, "_entries", dict(catalog.ATTACKS))
    monkeypatch.setattr(catalog, "MODALITIES", {"other": replace(SIGNAL, attacks=[f"{__name__}:Shake"])})


def test_every_attack_can_be_imported_from_the_catalog_and_found_by_name():
    assert {"columns", "disguise", "every-edit", "smooth"} < set(catalog.ATTACKS)
    for name, kind in catalog.ATTACKS.items():
        assert getattr(catalog, kind.__name__) is type(catalog.attack_named(name)) is kind
    assert not hasattr(catalog, "Shake")


@pytest.mark.parametrize(
    ("role", "names"),
    [
        (None, ["apgd", "vote", "edits"]),
        ("climb", ["apgd", "shake", "vote", "edits"]),
        ("search", ["apgd", "vote", "shake"]),
        ("exact", ["shake"]),
        ("extra", ["apgd", "vote", "edits", "shake"]),
    ],
)
def test_a_modalitys_attack_takes_its_role_in_the_audit(role, names, declared, monkeypatch):
    monkeypatch.setattr(Shake, "role", role)
    assert catalog.attack_named("shake") == Shake()
    assert [stage.attack.name for stage in plans.long_attacks(target(), EFFORTS["standard"])] == names

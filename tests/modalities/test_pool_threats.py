"""The threat that a pool in memory faces, and the categories that an attacker may send."""

import keras
import numpy as np
import pytest

import mtd_tf
from mtd_tf.defense.member import build_member
from mtd_tf.modalities.table import TABLE
from mtd_tf.modalities.table.schema import UNSEEN
from mtd_tf.modalities.table.settings import TableSettings
from mtd_tf.modalities.text import TEXT
from mtd_tf.threats.settings import ThreatSettings
from tests.modalities.table.sample import own_network, table

TABLES, BUDGET = TABLE, ThreatSettings(epsilon=0.1)


def member_on(x, weights=None, bias=(0, 0), name="member"):
    member = build_member(TABLES.builder.encoder(x, None, keyed=False, shared=False), lambda z: z, 2, name)
    if weights is not None:
        member.body.set_weights([np.array(weights, float), np.array(bias, float)])
    return member


def pool_of(*members):
    return mtd_tf.RandomSubsetVotingModel(list(members), k=1)


def test_a_partitioned_pool_faces_the_threat_of_all_its_partitions():
    parts = [table(range(50), ["a"] * 50), table(range(50, 100), ["b"] * 50)]
    members = [member_on(part, name=f"m{place}") for place, part in enumerate(parts)]
    start, ends = table([45] * 2, ["a"] * 2), table([56, 57], ["b"] * 2)
    for pool in (pool_of(*members), pool_of(*members[::-1])):
        threat = TABLES.threat(BUDGET, start, pool)
        assert threat.allows(start, ends).tolist() == [True, False]
        assert set(threat.schema.categories["kind"]) == {"a", "b", "", UNSEEN}


def test_spellings_that_one_member_tells_apart_are_separate_choices():
    x = table([0, 1], ["a", "b"])
    own = TABLE.with_settings(TableSettings(spelling="exact")).adapter.as_member(
        own_network(["A"], spare=0), x, None, None
    )
    threat = TABLES.threat(BUDGET, x, pool_of(member_on(x), own))
    assert {"a", "A", "b"} <= set(threat.schema.categories["kind"])
    member, capital = member_on(x, [[0, 0], [3, 0], [0, 0]]), table([0], ["A"])
    scores = threat.view(member, None).trace(threat.embed(capital))[0]
    assert np.ptp(scores) == pytest.approx(3)


@pytest.mark.parametrize(("columns", "accuracy"), [(None, 0), ({"kind": {"values": ["a", "b"]}}, 1)])
@pytest.mark.parametrize("attack", ["pgd", "edits"])
def test_a_model_that_only_an_unseen_category_fools_is_fooled(attack, columns, accuracy):
    x = table(range(8), ["a", "b"] * 4)
    member = member_on(x, [[0, 0], [2, 0], [2, 0]], bias=[0, 1])
    outcome = mtd_tf.attack(member, x, np.zeros(8, int), attack, epsilon=0.1, threat={"columns": columns})
    assert 1 - np.mean(outcome.success) == accuracy


def test_hardening_may_move_a_row_to_an_unseen_category():
    x = table(range(8), ["a", "b"] * 4)
    threat = TABLES.threat(BUDGET, x)
    region = threat.training_space(member_on(x)).region(x, 1)
    assert (region.high[:, threat.space.slots.index(("kind", "is", UNSEEN))] == 1).all()


def test_a_network_is_sent_its_whole_vocabulary_and_nothing_at_which_it_fails():
    network = own_network(["a", "rare"], spare=0)
    x = TABLES.adapter.inputs_for(network, table([0, 1], ["a", "a"]), None)
    assert set(TABLES.threat(BUDGET, x, network).schema.categories["kind"]) == {"a", "rare"}


def test_a_pool_of_text_members_faces_the_swaps_of_each():
    modality, y, members = TEXT, np.arange(20) % 2, []
    for text in ("red green", "oak ash"):
        encoder = modality.builder.encoder(np.array([text] * 20, object), y, keyed=False, shared=False)
        members.append(build_member(encoder, keras.layers.Flatten(), 2, text[:3]))
    texts = np.array(["red", "oak"], object)
    threat = modality.threat(ThreatSettings(epsilon=1, edits=["swap"]), texts, pool_of(*members))
    assert threat.allows(texts, np.array(["green", "ash"], object)).all()

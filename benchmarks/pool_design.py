"""The choices behind the default pool, on the digits' validation data: n, k, keys, varied architectures, and
training on each other's adversarial examples. 30% of the training data is held out, for a steadier figure."""

import tempfile
from dataclasses import replace

import click
import keras
import numpy as np
import tensorflow as tf

import mtd_tf
from mtd_tf.auditing.engine import run_audit
from mtd_tf.auditing.task import AuditTask
from mtd_tf.core import inputs
from mtd_tf.core.seeding import fresh_copy
from mtd_tf.defense.member import Member
from mtd_tf.modalities.image.threat import PixelThreat
from mtd_tf.runs.config.resolving import resolve
from mtd_tf.subjects.catalog import open_subject
from mtd_tf.subjects.intake import read_scenario
from mtd_tf.training.fitting import optimizer_for
from mtd_tf.training.steps import RegionTrainer

SETTINGS = {"data.validation_share": 0.3, "seed": 0}
MIXED = ["strided", "strided_deep", "cnn", "pooled", "mlp_wide"]


@click.command(help=__doc__)
def main() -> None:
    config, data = resolve(mtd_tf.load_config("digits", overrides=SETTINGS))
    threat, rng = PixelThreat(0.1), np.random.default_rng(0)
    validation = data.validation.x, data.validation.y

    def trained(changes: dict[str, object]) -> list[keras.Model]:
        with tempfile.TemporaryDirectory() as out:
            return list(
                mtd_tf.load(mtd_tf.train("digits", out=out, overrides=SETTINGS | changes, jobs=1)).members
            )

    def show(name: str, members: list[keras.Model], k: int) -> None:
        model = mtd_tf.RandomSubsetVotingModel(members, k)
        scenario = read_scenario(open_subject(model), validation, config.threat, config.audit.samples)
        report = run_audit(replace(AuditTask.of(scenario, config.audit), figure_only=True))
        figures = (report.clean_accuracy, report.worst_case_accuracy, report.resend["100"])
        click.echo(
            "{}, {} of {}: clean {:.1%}, worst case {:.1%}, 100 attempts {:.1%}".format(
                name, k, len(members), *figures
            )
        )

    def cross_trained(members: list[keras.Model]) -> list[keras.Model]:
        """As the default, but half of each batch is attacked through another member."""
        settings, fresh = (
            config.training,
            [Member(member.encoder, fresh_copy(member.body)) for member in members],
        )
        assert settings.epochs is not None
        updates = settings.epochs * -(-len(data.train) // settings.batch_size)
        trainers = [
            RegionTrainer(member, threat, data.train, settings, optimizer_for(settings, updates))
            for member in fresh
        ]
        updaters = [tf.function(trainer._update, reduce_retracing=True) for trainer in trainers]
        for epoch in range(settings.epochs):
            rows = data.train.take(rng.permutation(len(data.train)))
            share = settings.overshoot * min(1, (epoch + 1) / settings.epochs / settings.ramp)
            region = trainers[0].space.region(rows.x, share)
            for batch in inputs.batches(len(rows), settings.batch_size):
                near, y = region.take(batch), rows.y[batch]
                found = [t.method.attacked(t.gradients, near.random_point(rng), near, y) for t in trainers]
                offset, is_own = (
                    rng.integers(1, len(fresh)),
                    inputs.per_row(np.arange(len(y)) % 2, near.centre),
                )
                for place, update in enumerate(updaters):
                    update(near.centre, np.where(is_own, found[place], found[place - offset]), y)
        return fresh

    show("the preset", trained({}), 3)
    mixed = trained({"pool.n": 7, "pool.architectures": MIXED})
    for n, k in ((5, 3), (5, 4), (7, 3), (7, 5)):
        show("mixed families", mixed[:n], k)
    show("one architecture", trained({"pool.architectures": ["strided"]}), 3)
    show("mixed families, keyed", trained({"pool.architectures": MIXED, "pool.keyed": True}), 3)
    show("mixed families, cross-trained", cross_trained(mixed[:5]), 3)


if __name__ == "__main__":
    main()

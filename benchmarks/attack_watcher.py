"""Attacks the ProbeDetector with `label-only` callers who hide in several ways, and counts its false alarms.

Each caller has one input, and is refused once flagged. Beside the pool stands its first member, with only its margin.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import click
import numpy as np
import tensorflow as tf

from mtd_tf.attacks.base import Batch
from mtd_tf.attacks.goal import Goal
from mtd_tf.attacks.query.label_only import Caller, LabelOnly
from mtd_tf.core import inputs
from mtd_tf.core.inputs import Inputs
from mtd_tf.core.tracing import Traced
from mtd_tf.data.splits import Split
from mtd_tf.defense.classifiers import as_tensors, spec_of
from mtd_tf.defense.vote_rule import least_lead
from mtd_tf.defense.voting import RandomSubsetVotingModel
from mtd_tf.runs.store.folder import RunFolder
from mtd_tf.runs.store.models import load_data, load_pool
from mtd_tf.serving.detector import ProbeDetector
from mtd_tf.serving.saved_model import watched_outputs
from mtd_tf.serving.watching import ANSWER, LEAD, Calibration, Fingerprint, Seen, describe
from mtd_tf.threats.base import Threat

STYLES = (
    "plain",
    "shifted",
    "noisy",
    "mixed",
    "shifted mixed",
    "noisy mixed",
    "spread",
    "shifted spread",
    "noisy spread",
    "spread mixed",
)
EASY_PER_PROBE, NOISE_IN_BUDGETS, CLEAN_REQUESTS = 9, 2, 30_000


@dataclass
class Defender:
    model: RandomSubsetVotingModel
    fingerprint: Fingerprint
    threat: Threat
    validation: Split
    clean: Split

    def __post_init__(self) -> None:
        self.calibration = Calibration.fit(watched_outputs(self.model, self.fingerprint, self.validation.x))
        self._ask = Traced(self._answer, spec_of(self.clean.x))
        parts = (self._ask(inputs.take(self.clean.x, rows))[1] for rows in inputs.batches_of(self.clean.x))
        self.traffic = inputs.join([tf.nest.map_structure(np.asarray, part) for part in parts])

    def _answer(self, x: Any) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
        answers, lead = self.model.decide_with_lead(x)
        return answers.class_id, {ANSWER: answers.class_id, LEAD: lead, **describe(x, self.fingerprint)}

    def victims(self, count: int) -> Split:
        """Inputs that the threat lets change, and that every draw answers right."""
        rows = self.clean.take(np.flatnonzero(self.threat.attackers(self.clean.y))).sample(10 * count)
        is_right = self.model.rule.chance(self.model.member_labels(rows.x), rows.y) > 0.999
        return rows.take(np.flatnonzero(is_right)).sample(count)

    def false_alarms(self, rng: np.random.Generator) -> tuple[int, int]:
        """One caller sends every clean input, in a new order and to new voters each time. Also gives the requests."""
        parts = (as_tensors(inputs.take(self.clean.x, rows)) for rows in inputs.batches_of(self.clean.x))
        logits, rule = np.concatenate([*map(self.model.member_logits, parts)], axis=1), self.model.rule
        alarms = requests = 0
        while requests < CLEAN_REQUESTS:
            drawn = rule.draw(len(self.clean), len(logits), rng)[:, : rule.k]
            heard = tf.constant(np.take_along_axis(logits, drawn.T[..., None], axis=0))
            answers = rule.decide(tf.transpose(tf.argmax(heard, axis=2)), heard).class_id
            traffic = self.traffic | {ANSWER: answers.numpy(), LEAD: least_lead(heard, answers).numpy()}
            # An hour passes between requests, so that no alarm hides the next.
            detector = ProbeDetector(clock=lambda: 3600.0 * requests)  # noqa: B023
            for row in rng.permutation(len(self.clean)):
                (verdict,) = detector.observe_all([("honest", inputs.take(traffic, [row]))], self.calibration)
                is_alarm = verdict.is_new or verdict.is_spread or verdict.is_suspect
                alarms, requests = alarms + is_alarm, requests + 1
        return alarms, requests

    def attack(self, victims: Split, style: str, probes: int, stops: Callable[[int, Seen], bool]) -> float:
        """The accuracy that is left. `stops` sees each query of each victim, and says whether it was the last."""
        rng, noise = np.random.default_rng(0), self.threat.scaled(NOISE_IN_BUDGETS)

        def ask(x: Inputs, rows: np.ndarray) -> np.ndarray:
            if "noisy" in style:
                x = noise.sample(x, rng)
            if "shifted" in style:
                most = max(1, x.shape[1] // 14)
                x = np.stack([np.roll(image, rng.integers(-most, most + 1, 2), (0, 1)) for image in x])
            answers, seen = tf.nest.map_structure(
                np.asarray, self._ask(inputs.take(x, inputs.padded_rows(len(rows))))
            )
            for place, row in enumerate(rows):
                stopped[row] = stopped[row] or stops(row, inputs.take(seen, [place]))
            caller.used[stopped] = probes
            return answers[: len(rows)]

        goal, stopped = Goal(victims.y, len(self.model.class_names)), np.zeros(len(victims), bool)
        caller = Caller(ask, self.threat, Batch(victims.x, goal, victims.x), probes)
        proposed = deque(LabelOnly(steps=probes, stop_early=False).search(caller, rng), maxlen=1)[0][1]
        return float(self.model.rule.chance(self.model.member_labels(proposed), victims.y).mean())

    def watch(self, victims: Split, style: str, queries: int) -> str:
        sent, (noticed, warned) = np.zeros(len(victims), int), np.full((2, len(victims)), np.inf)
        # Each attack has a detector to itself, so that no other attack gives it away.
        detectors = [ProbeDetector() for _ in sent]
        rng, easiest = np.random.default_rng(0), np.argsort(self.traffic[LEAD])[len(self.clean) // 2 :]

        def stops(row: int, seen: Seen) -> bool:
            sent[row] += 1
            name = f"caller {sent[row] if 'spread' in style else 0}"
            if "mixed" in style:
                seen = inputs.join([seen, inputs.take(self.traffic, rng.choice(easiest, EASY_PER_PROBE))])
            (verdict,) = detectors[row].observe_all([(name, seen)], self.calibration)
            if verdict.is_suspect:
                warned[row] = min(warned[row], sent[row])
            if is_last := verdict.is_spread if "spread" in style else verdict.is_probing:
                noticed[row] = sent[row]
            return is_last

        probes = 100 if "spread" in style else queries // (1 + EASY_PER_PROBE * ("mixed" in style))
        left = self.attack(victims, style, probes, stops)
        found = f"within 100 probes (median {np.median(noticed):.0f}), {np.mean(noticed <= 100):.0%}"
        if "spread" in style:
            return f"{found} raised an alarm"
        logged = np.mean(np.minimum(noticed, warned) <= 100)
        return f"{found} flagged and {logged:.0%} flagged or suspect; {left:.1%} left"


def defenders(run: str, split: str, clean_file: str | None) -> dict[str, Defender]:
    folder = RunFolder.open(run)
    config = folder.config()
    data, pool = load_data(folder, config), load_pool(folder, config)
    one = RandomSubsetVotingModel(pool.members[:1], 1, class_names=pool.class_names)
    validation, clean = data.validation.sample(2000), getattr(data, split).sample(10_000)
    if clean_file:
        with np.load(clean_file) as arrays:
            clean = Split(arrays["x"], arrays["y"])
    parts = data.modality.serving.fingerprint, data.threat(config.threat), validation, clean
    return {"pool": Defender(pool, *parts), "one network": Defender(one, *parts)}


@click.command(help=__doc__)
@click.argument("run")
@click.option("--victims", "count", default=100)
@click.option("--queries", default=10_000)
@click.option("--split", type=click.Choice(["validation", "test"]), default="test")
@click.option("--clean", help="An .npz file of raw inputs `x` and class numbers `y`, in place of the split.")
@click.option("--style", "styles", type=click.Choice(STYLES), multiple=True, default=STYLES)
def main(run: str, count: int, queries: int, split: str, clean: str | None, styles: tuple[str, ...]) -> None:
    for name, defender in defenders(run, split, clean).items():
        victims = defender.victims(count)
        is_image = np.ndim(victims.x) == 4
        alarms, requests = defender.false_alarms(np.random.default_rng(0))
        click.echo(
            f"{name}: {alarms} false alarms in {requests:,} requests of {len(defender.clean):,} inputs"
        )
        left = defender.attack(victims, "plain", 300, lambda row, seen: False)
        click.echo(
            f"  unwatched, 300 queries: {left:.1%} left of {len(victims)} inputs that were answered right"
        )
        for style in (style for style in styles if is_image or "shifted" not in style):
            click.echo(f"  {style}: {defender.watch(victims, style, queries)}")


if __name__ == "__main__":
    main()

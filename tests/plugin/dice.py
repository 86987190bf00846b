"""Another package's modality and attack: rolls of six dice, which an attacker may nudge."""

from dataclasses import dataclass, replace
from pathlib import Path

import keras
import numpy as np

from mtd_tf.attacks.base import Attack
from mtd_tf.core.section import Section
from mtd_tf.data.rows import Rows
from mtd_tf.modalities.arrays import float_signature
from mtd_tf.modalities.base import MemberBuilder, Parts, Reader, Serving, ThreatBuilder
from mtd_tf.modalities.modality import Modality
from mtd_tf.threats.box import BoxThreat


class DiceSettings(Section):
    """How rolls are read."""

    sides: int = 6
    """The highest roll."""


class DiceReader(Reader[DiceSettings]):
    def read(self, path, *, labelled, label=None):
        rolls = np.loadtxt(path)
        return replace(self.convert(rolls[:, 1:]), labels=rolls[:, 0].astype(int))

    def convert(self, x):
        return Rows(np.asarray(x, np.float32), self.settings)

    def summary(self):
        return "rolls of dice"


class DiceBuilder(MemberBuilder[DiceSettings]):
    architectures = {"tally": lambda x: keras.layers.Dense(8)(x)}

    def defaults(self, x, y):
        return {"threat": {"epsilon": 0.25}, "pool": {"architectures": ["tally"]}}

    def encoder(self, x, y, *, keyed, shared):
        rolls = keras.Input(x.shape[1:])
        return keras.Model(rolls, keras.layers.Rescaling(1.0, -float(x.mean()))(rolls))


class DiceThreat(ThreatBuilder[DiceSettings]):
    def build(self, settings, x, model=None):
        return BoxThreat(settings.epsilon, settings.norm, (1, self.settings.sides))


class DiceServing(Serving[DiceSettings]):
    def signatures(self, spec):
        return {"serving_default": float_signature(spec)}

    def sample_inputs(self, spec):
        return np.ones((2, *spec.shape[1:]), np.float32)


DICE = Modality(
    name="dice",
    settings=DiceSettings(),
    architectures=list(DiceBuilder.architectures),
    parts=Parts(DiceReader, DiceBuilder, DiceThreat, DiceServing),
    recognises=lambda source: isinstance(source, Path) and source.suffix == ".dice",
)


@dataclass(frozen=True, kw_only=True)
class RoundUp(Attack):
    """Raises every die as far as the threat allows."""

    name = "round-up"
    needs_gradients = False
    in_every_audit = True

    def propose(self, target, batch, rng):
        return target.threat.realise(batch.x, target.threat.region(batch.x).high)

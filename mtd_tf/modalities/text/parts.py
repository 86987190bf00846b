"""Text, from file to served label."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import keras
import numpy as np
import pandas as pd
import tensorflow as tf

from mtd_tf.core.errors import InputError
from mtd_tf.core.progress import log
from mtd_tf.data.rows import Rows
from mtd_tf.data.spaces import trimmed
from mtd_tf.defense.classifiers import input_spec, members_of
from mtd_tf.modalities import base
from mtd_tf.modalities.base import Range
from mtd_tf.modalities.text import reader
from mtd_tf.modalities.text.folding import scripts_of
from mtd_tf.modalities.text.layers import TrimTexts, WordVectors
from mtd_tf.modalities.text.ngrams.layers import NgramScores, StretchScores
from mtd_tf.modalities.text.ngrams.member import fitted_member, ngram_member, ngram_scores
from mtd_tf.modalities.text.ngrams.spacing_trial import spacing_settings
from mtd_tf.modalities.text.ngrams.stretch_training import StretchTraining, plain_member
from mtd_tf.modalities.text.settings import ARCHITECTURES, MAX_CHARACTERS, NGRAMS, STRETCH, TextSettings
from mtd_tf.modalities.text.threat.disguises import KINDS, Disguises
from mtd_tf.modalities.text.threat.edits import TextThreat
from mtd_tf.modalities.text.threat.lexicon import Corpus, Lexicon, lexicon_of, united, unpacked
from mtd_tf.modalities.text.threat.sites import Rules
from mtd_tf.modalities.text.words import member as bodies
from mtd_tf.modalities.text.words.member import fit_encoder
from mtd_tf.modalities.text.words.ranking import word_vectors
from mtd_tf.serving.signature import Signature, demand, demand_shape
from mtd_tf.threats.base import Threat
from mtd_tf.threats.settings import DEFAULT_EDITS, ThreatSettings
from mtd_tf.training import model_files
from mtd_tf.training.fitting import History
from mtd_tf.training.member import MemberJob

_FOR_NGRAMS = {"clean_weight": 0.7, "give_up": 1.0, "balance": 0.0, "ramp": 0.0}
_FOR_STRETCHES = {"learning_rate": 0.005, "clean_weight": 0.4}
_FOR_WORDS = {"clean_weight": 0.83}
_SHORT_TEXT, _CHARACTERS_TO_SEE = 150, 6_000_000
_SURROGATE_NGRAMS = 30_000
_UNDONE_ON_DEMAND = {"leet", "markup"}
_HARMLESS_TEXTS = 200
_ENOUGH_FOR_SWAPS = 1000
_SAMPLE_TEXTS = (
    "Thank you, that was great!",
    "the worst service I have ever had",
    "What time does it leave?",
    "Not bad at all \N{THUMBS UP SIGN}",
    "a mistpyed word, and twowords joined",
    "two\nlines\tand a tab",
    "Grüße, спасибо, 谢谢, धन्यवाद",
    "",
    "many words " * 200,
)


def _built_in_encoder(model: keras.Model) -> WordVectors | NgramScores | None:
    words = word_vectors(model)
    return ngram_scores(model) if words is None else words


def _undone(threat: Threat | None) -> tuple[str, ...]:
    """Undoing these costs a member something, so it does so only under a threat that has them."""
    kinds = threat.disguises.kinds if isinstance(threat, TextThreat) else ()
    return tuple(kind for kind in kinds if kind in _UNDONE_ON_DEMAND)


def _epochs(rows_to_see: float, x: np.ndarray) -> int:
    return int(np.clip(math.ceil(rows_to_see / len(x)), 2, 30))


class TextReader(base.Reader[TextSettings]):
    has_columns = True

    def read(self, path: Path, *, labelled: bool, label: str | None = None) -> Rows:
        if labelled:
            return self._rows(
                reader.read_labelled(path, self.settings.column, label, self.settings.leave_out_over)
            )
        return self._rows(reader.read_unlabelled(path, self.settings.column))

    def read_in_chunks(self, path: Path) -> Iterator[Rows]:
        return map(self._rows, reader.unlabelled_chunks(path, self.settings.column))

    def convert(self, x: Any) -> Rows:
        return self._rows(reader.from_memory(x, self.settings.column))

    def convert_for_answers(self, x: Any) -> Rows:
        return self._rows(reader.marking_too_long(*reader.cells_in_memory(x, self.settings.column)))

    def convert_for_training(self, x: Any) -> tuple[Rows, np.ndarray | None]:
        cells, column = reader.cells_in_memory(x, self.settings.column)
        kept = reader.short_enough(pd.Series(cells, dtype=object), self.settings.leave_out_over)
        rows = self._rows(replace(reader.from_memory(cells[kept], None), column=column))
        return rows, None if kept.all() else kept

    def _rows(self, found: reader.Texts) -> Rows:
        settings = self.settings.model_copy(update={"column": found.column})
        rows = Rows(found.texts, settings, found.labels, found.label_column, too_long=found.too_long)
        return replace(rows, ids=found.ids, details=found.details)

    def summary(self) -> str:
        return "texts" + ("" if self.settings.column is None else f" in column {self.settings.column!r}")


class TextBuilder(base.MemberBuilder[TextSettings]):
    architectures = base.bodies_by_name(ARCHITECTURES, bodies, "mtd_tf.papers.architectures:TEXT")
    trial_keys = ("text.spaces", "threat.edits")

    def defaults(self, x: np.ndarray, y: np.ndarray) -> dict[str, Any]:
        return {"threat": {"epsilon": 1}, "pool": {"architectures": [NGRAMS]}}

    def defaults_under(self, threat: ThreatSettings, x: np.ndarray) -> dict[str, Any]:
        is_padded = self.benign is not None and "append" in threat.edits and not self.settings.spaces
        return {"pool": {"architectures": [STRETCH]}} if is_padded else {}

    def choose(self, job: MemberJob) -> dict[str, Any]:
        # Whoever wants to pass a detector does change spacing, whatever that does to the text.
        return spacing_settings(job.train, job.classes, self.settings) if self.benign is None else {}

    def recipe(self, architectures: Sequence[str], x: np.ndarray) -> dict[str, Any]:
        shared = {"batch_size": 128 if len(x) >= 2000 else 32, "learning_rate": 0.01}
        if set(architectures) == {STRETCH}:
            return {"epochs": max(4, _epochs(30_000, x)), **shared, **_FOR_NGRAMS, **_FOR_STRETCHES}
        if not set(architectures) <= {NGRAMS, STRETCH}:
            return {"epochs": _epochs(60_000, x), **shared, **_FOR_WORDS}
        # A longer text holds more n-grams, so one step moves its scores further.
        length = max(_SHORT_TEXT, sum(map(len, x)) / len(x))
        # Without a benign class a member starts fitted, and long steps would undo that.
        rate, rows = (0.002, 12_000) if self.benign is None else (0.01, 30_000)
        shared["learning_rate"] = round(rate * math.sqrt(_SHORT_TEXT / length), 5)
        return {"epochs": _epochs(min(rows, _CHARACTERS_TO_SEE / length), x), **shared, **_FOR_NGRAMS}

    def member(self, plan: base.MemberPlan) -> keras.Model:
        if plan.architecture not in (NGRAMS, STRETCH):
            return super().member(plan)
        corpus, benign = Corpus.of(plan.x, plan.y), None if plan.threat is None else plan.threat.exempt
        lexicon = lexicon_of(self.fitted or corpus).packed
        undone = _undone(plan.run_threat)
        if plan.shared:
            return fitted_member(
                corpus, self.settings, plan.classes, plan.name, lexicon=lexicon, undone=undone
            )
        options: dict[str, Any] = {"lexicon": lexicon, "undone": undone, "clean_weight": plan.clean_weight}
        return ngram_member(corpus, self.settings, plan.classes, plan.name, benign=benign, **options)

    def fit_without_gradients(self, job: MemberJob, threat: Threat) -> tuple[keras.Model, History] | None:
        stored = None if job.network is None else ngram_scores(model_files.from_bytes(job.network))
        if not isinstance(stored, StretchScores) and (job.architecture != STRETCH or job.shared_encoder):
            return None
        corpus, validation = (Corpus.of(split.x, split.y) for split in (job.train, job.validation))
        lexicon = lexicon_of(self.fitted or corpus).packed
        if job.settings.method == "plain":
            return plain_member(
                corpus, validation, self.settings, job.classes, job.name, lexicon, _undone(threat)
            )
        if self.benign is None or self.settings.spaces:
            raise InputError(
                "A `stretch` member needs a harmless class, named with --benign, and cannot have text.spaces. "
                "Otherwise set pool.architectures to [ngrams]."
            )
        assert isinstance(threat, TextThreat)
        rng = np.random.default_rng(job.seed)
        training = StretchTraining(
            corpus, self.settings, job.classes, self.benign, threat.depth, rng, _undone(threat)
        )
        history = training.fit(job.settings, validation)
        if not (job.may_collapse or training.raises_alarms()):
            raise InputError(
                f"{job.name} raises no alarm on its own training texts, so it was not kept. Check the labels, or "
                "train for longer. For texts of only a word or two, set pool.architectures to [ngrams]."
            )
        return training.member(job.name, lexicon), history

    def surrogate(self, x: np.ndarray, y: np.ndarray, classes: int, slot: int) -> keras.Model:
        settings = TextSettings(spaces=True, ngrams=_SURROGATE_NGRAMS, longest=5)
        return fitted_member(Corpus.of(x, y), settings, classes, f"surrogate_{slot}", penalty=10 * 3.0**-slot)

    def encoder(self, x: np.ndarray, y: np.ndarray, *, keyed: bool, shared: bool) -> keras.Model:
        corpus = Corpus.of(x, y)
        return fit_encoder(corpus, self.settings, lexicon_of(self.fitted or corpus), shared=shared)


class TextThreatBuilder(base.ThreatBuilder[TextSettings]):
    def build(self, settings: ThreatSettings, x: np.ndarray, model: keras.Model | None = None) -> TextThreat:
        assert settings.epsilon is not None
        swaps, characters = "swap" in settings.edits, "character" in settings.edits
        rules = Rules(self._lexicon(model, swaps), swaps, characters)
        scripts = scripts_of(np.ravel(x) if self.fitted is None else self.fitted.texts)
        disguises = replace(self._disguises(settings), scripts=scripts)
        epsilon = settings.epsilon if swaps or characters else 0
        exempt = self.benign if disguises.appends else None
        threat = TextThreat(epsilon, rules, disguises, exempt, self.settings.places)
        return threat if model is None else threat.as_stored_in(model)

    def _disguises(self, settings: ThreatSettings) -> Disguises:
        kinds = tuple(kind for kind in KINDS if kind in settings.edits)
        if "append" not in kinds:
            return Disguises(kinds)
        if self.benign is not None and self.fitted is not None:
            harmless = self.fitted.texts[self.fitted.y == self.benign]
            return Disguises(kinds, tuple(harmless[:: 1 + len(harmless) // _HARMLESS_TEXTS]))
        # The default has `append` whether or not there is a benign class, and so does a stored run's.
        if self.benign is None and {*settings.edits} not in DEFAULT_EDITS:
            raise InputError(
                "threat.edits has `append`, which adds harmless text. Name the harmless class with --benign."
            )
        return Disguises(tuple(kind for kind in kinds if kind != "append"))

    def _lexicon(self, model: keras.Model | None, swaps: bool) -> Lexicon:
        members = [] if model is None else members_of(model)
        packed = {"" if layer is None else layer.lexicon for layer in map(_built_in_encoder, members)}
        carried = [*map(unpacked, sorted(packed - {""}))]
        # Members that differ each saw a part of the data, or are a user's own: the texts at hand add to them.
        if carried and (len(packed) == 1 or self.fitted is None):
            return united(carried)
        if self.fitted is None:
            raise ValueError("A threat for text needs labelled texts: call `fitted_on(x, y)` first.")
        if swaps and members and not carried and len(self.fitted.texts) < _ENOUGH_FOR_SWAPS:
            log.warning(
                "Word swaps are worked out from only %d texts, so they are few and the model may look "
                "more robust than it is. Give more data.",
                len(self.fitted.texts),
            )
        return united([*carried, lexicon_of(self.fitted)])


_FINGERPRINT_BYTES, _FINGERPRINT_BUCKETS = 512, 509


class TextServing(base.Serving[TextSettings]):
    def signatures(self, spec: tf.TensorSpec) -> dict[str, Signature]:
        def prepare(request: dict[str, tf.Tensor]) -> tf.Tensor:
            texts = demand_shape(request["inputs"], (), "inputs")
            fits = tf.strings.length(texts, "UTF8_CHAR") <= MAX_CHARACTERS
            texts = demand(fits, f"A text in `inputs` may have at most {MAX_CHARACTERS:,} characters.", texts)
            is_valid = tf.strings.unicode_transcode(texts, "UTF-8", "UTF-8") == texts
            texts = demand(is_valid, "`inputs` must be UTF-8 text.", texts)
            # A run on a sheet may hold a user's network that was stored before it did this itself.
            texts = texts if self.settings.column is None else trimmed(texts)
            return texts if spec.shape.rank == 1 else texts[:, None]

        specs = {"inputs": tf.TensorSpec([None], tf.string)}
        return {"serving_default": Signature(specs, prepare, lambda x: {"inputs": x.reshape(len(x))})}

    def sample_inputs(self, spec: tf.TensorSpec) -> np.ndarray:
        return np.array(_SAMPLE_TEXTS, object).reshape(-1, *spec.shape[1:])

    def fingerprint(self, x: tf.Tensor) -> tf.Tensor:
        """Which hashed triples of bytes the start of the text holds, as a vector of length 1."""
        letters = tf.strings.regex_replace(tf.strings.lower(tf.reshape(x, [-1])), r"[\s\pZ\pC]+", "")
        codes = tf.cast(tf.io.decode_raw(letters, tf.uint8, fixed_length=_FINGERPRINT_BYTES), tf.int32)
        triples = (codes[:, :-2] * 961 + codes[:, 1:-1] * 31 + codes[:, 2:]) % _FINGERPRINT_BUCKETS
        held = tf.raw_ops.DenseBincount(
            input=triples, size=_FINGERPRINT_BUCKETS, weights=tf.zeros([0]), binary_output=True
        )
        return tf.math.l2_normalize(tf.reshape(held, (-1, _FINGERPRINT_BUCKETS)), axis=1)


class TextAdapter(base.Adapter[TextSettings]):
    def settings_for(self, model: keras.Model, x: Any = None) -> TextSettings:
        spec = input_spec(model)
        takes_strings = isinstance(spec, tf.TensorSpec) and spec.dtype == tf.string
        if spec is not None and not (takes_strings and tuple(spec.shape[1:]) in ((), (1,))):
            raise InputError(
                f"A model for text must take one string per input, and {model.name!r} does not. Put its "
                "tokenising inside it, such as a TextVectorization layer."
            )
        return self.settings

    def as_member(
        self, model: keras.Model, x: np.ndarray, y: np.ndarray, value_range: Range | None
    ) -> keras.Model:
        if _built_in_encoder(model) is not None:
            return model
        spec, raw = input_spec(model), keras.Input((), dtype="string", name="inputs")
        texts = TrimTexts()(raw)
        is_flat = spec is None or spec.shape.rank == 1
        return keras.Model(raw, model(texts if is_flat else keras.ops.expand_dims(texts, 1)), name=model.name)


PARTS = base.Parts(TextReader, TextBuilder, TextThreatBuilder, TextServing, TextAdapter, fit=Corpus.of)

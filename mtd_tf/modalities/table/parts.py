"""Tables, from file to served label."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np
import pandas as pd
import tensorflow as tf

from mtd_tf.core import inputs
from mtd_tf.core.errors import InputError
from mtd_tf.core.inputs import Inputs
from mtd_tf.core.progress import log
from mtd_tf.data.delimited import name_key
from mtd_tf.data.rows import Rows
from mtd_tf.data.settings import DateOrder
from mtd_tf.data.sheets import find_column, find_label, is_named_like_an_id, read_sheet
from mtd_tf.defense.classifiers import as_tensors, is_pool, members_of, spec_of
from mtd_tf.defense.member import Member
from mtd_tf.modalities import base
from mtd_tf.modalities.arrays import float_signature
from mtd_tf.modalities.base import Range
from mtd_tf.modalities.table.members import architectures as bodies
from mtd_tf.modalities.table.members import forms
from mtd_tf.modalities.table.members.architectures import for_labels, for_pool, for_threat, two_part_detector
from mtd_tf.modalities.table.members.layers import EncodeColumns, KeepColumns
from mtd_tf.modalities.table.members.tree_layers import leaves_layer
from mtd_tf.modalities.table.members.trees import forests_of, on_columns, tree_member
from mtd_tf.modalities.table.reading import reader
from mtd_tf.modalities.table.reading.dates import order_of
from mtd_tf.modalities.table.reading.giveaways import counts_rows, giveaways
from mtd_tf.modalities.table.reading.reader import Columns, as_frame, rounded, typed_columns
from mtd_tf.modalities.table.schema import Schema
from mtd_tf.modalities.table.settings import MAX_MAGNITUDE, NETWORKS, TREES, TableSettings
from mtd_tf.modalities.table.signatures import column_signature
from mtd_tf.modalities.table.threat.search import TableThreat
from mtd_tf.modalities.table.threat.space import Space
from mtd_tf.modalities.table.threat.view import encoding_layer
from mtd_tf.modalities.table.typical_row import typical_row
from mtd_tf.serving.signature import Signature
from mtd_tf.serving.watching import plain_fingerprint
from mtd_tf.threats.base import Threat
from mtd_tf.threats.settings import ThreatSettings
from mtd_tf.training import model_files
from mtd_tf.training.fitting import History
from mtd_tf.training.member import MemberJob

_SAMPLE_ROWS = 16
_TYPICAL_ROWS = 10_000


def _columns(x: Inputs, settings: TableSettings) -> Columns:
    """Raw columns, from those or from a user's matrix."""
    names = list(settings.inputs)
    if not isinstance(x, dict) and len(names) != x.shape[1]:
        names = reader.positional_names(x.shape[1])
    return forms.to_columns(x, names)


def _encoder(x: Inputs, settings: TableSettings, *, raw: bool = False) -> keras.Model:
    schema = Schema.fit(_columns(x, settings), settings.spelling).summarised()
    given = base.placeholders_for(spec_of(x))
    columns = forms.symbolic_columns(given, schema.names)
    encode = EncodeColumns(schema.to_json(), settings.scaling == "range", raw)
    return keras.Model(given, encode([columns[name] for name in schema.names]), name="encoder")


class TableReader(base.Reader[TableSettings]):
    has_columns = True

    def read(self, path: Path, *, labelled: bool, label: str | None = None) -> Rows:
        settings = self.settings
        expected = [*settings.file_columns, *([label] if labelled and label else [])]
        frame = read_sheet(path, expected)
        if not labelled:
            return self._unlabelled(frame, len(frame), path)
        label = find_label(frame, label, path)
        if label in settings.inputs:
            raise InputError(
                f"{label!r} is the label, so it cannot be an input. Take it out of table.columns."
            )
        labels = frame.pop(label).to_numpy(object)
        others = {name: kind for name, kind in settings.columns.items() if name != label}
        x, settings = typed_columns(frame, settings.model_copy(update={"columns": others}), str(path))
        return Rows(rounded(x), settings, labels, label, details=frame, unrounded=x)

    def read_in_chunks(self, path: Path) -> Iterator[Rows]:
        for frame, length in reader.frames_with_evidence(path, self.settings):
            yield self._unlabelled(frame, length, path)

    def _unlabelled(self, frame: pd.DataFrame, length: int, path: Path) -> Rows:
        """The first `length` rows of `frame`."""
        used = set(map(name_key, self.settings.inputs))
        names = [name for name in frame if is_named_like_an_id(name) and name_key(name) not in used]
        x, settings = typed_columns(frame, self.settings, str(path))
        ids = frame[names].iloc[:length].reset_index(drop=True) if names else None
        return Rows(rounded(inputs.take(x, slice(length))), settings, ids=ids)

    def convert(self, x: Any) -> Rows:
        columns, settings = typed_columns(as_frame(x), self.settings, "The table")
        return Rows(rounded(columns), settings, unrounded=columns)

    def declared_inputs(self) -> list[str]:
        return list(self.settings.inputs)

    def date_order(self, column: str) -> DateOrder | None:
        return order_of(column, self.settings)

    def without_counters(self, rows: Rows) -> Rows:
        assert rows.labels is not None
        assert isinstance(rows.settings, TableSettings)
        dates = rows.settings.dates
        declared, y = set(map(name_key, self.settings.inputs)), pd.factorize(rows.labels)[0]
        for name, column in rows.x.items():
            is_inferred = column.dtype != object and name_key(name) not in declared
            if is_inferred and name not in dates and counts_rows(name, column, y):
                log.warning(
                    "Left out column %r: it counts the rows, like an id. To use it, set its type in table.columns",
                    name,
                )
                rows = self.without_column(rows, name)
        return rows

    def without_column(self, rows: Rows, column: str) -> Rows:
        assert isinstance(rows.settings, TableSettings)
        if column not in rows.x or name_key(column) in map(name_key, self.settings.inputs):
            return rows
        if len(rows.x) == 1:
            raise InputError(f"The table has no column to learn from, apart from {column!r}.")
        settings = rows.settings.model_copy(update={"columns": rows.settings.columns | {column: "ignore"}})
        x, unrounded = (
            whole and {name: whole[name] for name in settings.inputs} for whole in (rows.x, rows.unrounded)
        )
        return replace(rows, x=x, unrounded=unrounded, settings=settings)

    def settings_for_partitions(self, x: Inputs, column: str | None) -> list[TableSettings]:
        settings = self.settings
        ignored = {name: "ignore" for name in x if column and name_key(name) == name_key(column)}
        if settings.decimal and not ignored:
            return []
        marks = settings.decimal or ".,"
        return [settings.with_values(columns=settings.columns | ignored, decimal=mark) for mark in marks]

    def summary(self) -> str:
        def listed(kind: str) -> str:
            names = [name for name, found in self.settings.columns.items() if found == kind]
            return ", ".join(names[:8]) + (", ..." if len(names) > 8 else "")

        counts: Counter[str] = Counter(self.settings.columns.values())
        words = {"number": "numeric", "category": "categorical", "date": "dated", "ignore": "ignored"}
        parts = [f"{counts[kind]} {word} ({listed(kind)})" for kind, word in words.items() if counts[kind]]
        return f"a table with these columns: {'; '.join(parts)}"


class TableBuilder(base.MemberBuilder[TableSettings]):
    architectures = base.bodies_by_name(NETWORKS, bodies, "mtd_tf.papers.architectures:TABLE")
    for_intervals = ("binned", "mlp")
    trial_keys = ("pool.architectures",)

    def defaults(self, x: Inputs, y: np.ndarray) -> dict[str, Any]:
        for name in giveaways(_columns(x, self.settings), y):
            log.warning(
                "Column %r alone gives the label away. If it is not known before the label is, set it to "
                "`ignore` in table.columns",
                name,
            )
        return for_labels(y)

    def recipe(self, architectures: Sequence[str], x: Inputs) -> dict[str, Any]:
        return for_pool(architectures, inputs.count(x))

    def defaults_under(self, threat: ThreatSettings, x: Inputs) -> dict[str, Any]:
        return for_threat(threat, self.settings, _columns(x, self.settings))

    def architecture(self, name: str, encoder: keras.Model) -> base.Architecture:
        schema = encoder.layers[-1].schema
        numbers = schema.numbers
        if name in ("piecewise", "periodic"):
            return partial(getattr(bodies, name), numbers=len(numbers))
        if name != "anchored":
            return self.architectures[name]
        anchors = [role != "position" or len(numbers[of].values) <= 2 for of, role, _ in schema.slots()]
        return partial(bodies.anchored, anchors=anchors)

    def member(self, plan: base.MemberPlan) -> keras.Model:
        benign = None if plan.threat is None else plan.threat.exempt
        if plan.architecture != "anchored" or plan.classes != 2 or benign is None:
            return super().member(plan)
        encoder = self.encoder(plan.x, plan.y, keyed=plan.keyed, shared=plan.shared)
        spread = slice(None, None, 1 + len(plan.y) // _TYPICAL_ROWS)
        typical = encoder(as_tensors(inputs.take(plan.x, spread))).numpy()
        return two_part_detector(encoder, self.architecture("anchored", encoder), typical, benign, plan.name)

    def choose(self, job: MemberJob) -> dict[str, Any]:
        from mtd_tf.modalities.table.members import choice  # Predicting needs no sklearn.

        return {"pool.architectures": choice.chosen_architectures(job)} if choice.allows_trees(job) else {}

    def surrogate_recipe(self, members: Sequence[keras.Model]) -> tuple[list[str], dict[str, Any]] | None:
        return ([TREES], {"effort": 0.5, "balance": 0.0}) if all(map(forests_of, members)) else None

    def fit_without_gradients(self, job: MemberJob, threat: Threat) -> tuple[keras.Model, History] | None:
        if job.architecture != TREES and not (
            job.network and forests_of(model_files.from_bytes(job.network))
        ):
            return None
        from mtd_tf.modalities.table.members.boosting import Boosting  # Predicting needs no sklearn.

        assert isinstance(threat, TableThreat)
        encoder, rng = _encoder(job.train.x, self.settings, raw=True), np.random.default_rng(job.seed)
        space, against = Space(encoder.layers[-1].schema), None if job.settings.method == "plain" else threat
        boosting = Boosting(space, job.classes, job.train, job.validation, against, job.settings, rng)
        forests = boosting.forests()
        return tree_member(encoder, forests, job.name, boosting.benign), [boosting.figures(forests)]

    def encoder(self, x: Inputs, y: np.ndarray, *, keyed: bool, shared: bool) -> keras.Model:
        return _encoder(x, self.settings)

    def owners(self, x: Columns) -> np.ndarray:
        return pd.factorize(np.array([self.settings.dates.get(name, name) for name in x], object))[0]

    def readers(self, members: Sequence[keras.Model]) -> list[int]:
        dates, layers = self.settings.dates, [*map(encoding_layer, members)]
        shares = (self.settings.inputs if layer is None else layer.schema.names for layer in layers)
        counts = Counter(column for names in shares for column in {dates.get(name, name) for name in names})
        return sorted(counts.values(), reverse=True)

    def narrowed(self, x: Columns, features: np.ndarray) -> Columns:
        return {name: x[name] for name in np.array([*x], object)[features]}

    def widened(self, member: Member, x: Columns, features: np.ndarray) -> Member:
        raw, layer = base.placeholders_for(spec_of(x)), member.encoder.layers[-1]
        kept = KeepColumns([[*x].index(name) for name in layer.schema.names])([*raw.values()])
        return Member(keras.Model(raw, layer(kept), name="encoder"), member.body, member.name)


class TableThreatBuilder(base.ThreatBuilder[TableSettings]):
    def build(self, settings: ThreatSettings, x: Inputs, model: keras.Model | None = None) -> TableThreat:
        columns = _columns(x, self.settings)
        if model is None:
            schema = replace(Schema.fit(columns, self.settings.spelling), dates=self.settings.dates)
            threat = TableThreat.declared(settings, schema, columns, benign=self.benign)
            return threat.fitted_to(self._is_readable, x, every_column=True)
        schema, refused = replace(forms.pooled_schema(model, columns), dates=self.settings.dates), set()
        networks = [member for member in members_of(model) if encoding_layer(member) is None]
        for network in networks:
            refused |= forms.refused_categories(network, inputs.take(x, slice(1)), list(schema.categories))
        threat = TableThreat.declared(
            settings, schema, columns, benign=self.benign, from_training=False, refused=refused
        )
        free = [name for name in threat.movable if name in schema.categories and threat.is_free(name)]
        if networks and (prose := [name for name in free if forms.holds_prose(columns[name])]):
            raise InputError(
                f"The columns {prose} hold free text, and an audit of a table cannot edit words. Name the other "
                "columns in threat.columns. To attack a text, audit a function of that text alone."
            )
        answers = partial(forms.gives_scores, networks) if networks else self._is_readable
        return threat.fitted_to(answers, x, every_column=True)

    def _is_readable(self, x: Inputs) -> np.ndarray:
        """A run's members answer any row, but `predict` should take the examples that an audit finds."""
        sizes = np.abs([column for column in _columns(x, self.settings).values() if column.dtype != object])
        is_clipped = np.isinf(sizes) & (self.settings.infinity == "clip")
        return np.asarray((np.isnan(sizes) | (sizes < MAX_MAGNITUDE) | is_clipped).all(axis=0))


class TableServing(base.Serving[TableSettings]):
    def signatures(self, spec: Any) -> dict[str, Signature]:
        signature = column_signature(spec, self.settings) if isinstance(spec, dict) else float_signature(spec)
        return {"serving_default": signature}

    def boolean_words(self, model: keras.Model) -> dict[str, tuple[str, str]]:
        return forms.boolean_words(model)

    def sample_inputs(self, spec: Any) -> Inputs:
        rng = np.random.default_rng(0)

        def made_up(part: tf.TensorSpec) -> np.ndarray:
            shape = (_SAMPLE_ROWS, *part.shape[1:])
            if part.dtype == tf.string:
                return rng.choice(np.array(["", "a", "b"], object), shape)
            values = rng.choice([0, 1] if part.dtype.is_integer else [-1, 0, 0.5, 1, 5, 50, 1000], shape)
            return values.astype(part.dtype.as_numpy_dtype)

        sample = inputs.each(made_up, spec)
        for name in self.settings.date_parts:
            sample[name] = rng.integers(1, 7, _SAMPLE_ROWS).astype(np.float32)
        return sample

    def example_input(self, spec: Any, x: Inputs) -> Inputs:
        return typical_row(x) if isinstance(spec, dict) and isinstance(x, dict) else self.sample_inputs(spec)

    def fingerprint(self, x: Any) -> tf.Tensor:
        """Numbers count by their order of magnitude, or the column with the largest unit would hide the others."""
        return plain_fingerprint(x, tf.asinh)


class TableAdapter(base.Adapter[TableSettings]):
    def settings_for_queries(self) -> TableSettings:
        # The model knows its dates as they are written, and not as the parts that members take.
        return self.settings.model_copy(update={"infer_dates": False})

    def settings_for(self, model: keras.Model, x: Any = None) -> TableSettings:
        settings = self._for_inputs(model, x)
        if is_pool(model) or encoding_layer(model):
            return settings
        codes = forms.looked_up_columns(model, forms.checked_spec(model))
        kinds = {name: self.settings.columns.get(name, "category") for name in codes}
        return settings.model_copy(update={"columns": settings.columns | kinds}) if kinds else settings

    def _for_inputs(self, model: keras.Model, x: Any = None) -> TableSettings:
        spec = forms.checked_spec(model)
        stated = self.settings
        if spec is not None and not isinstance(spec, dict) and stated.other_columns == "infer":
            # A model of a matrix was given 20240304 as a number, and must not get a weekday in its place.
            stated = stated.model_copy(update={"infer_dates": False})
        if not isinstance(spec, dict) and hasattr(x, "keys"):
            # A matrix has no names, and a threat names its columns. If all of them fit, none is an id.
            fits = spec is not None and spec.shape[1] == len(x.keys())
            settings = TableSettings(columns=dict.fromkeys(map(str, x), "number")) if fits else stated
            return typed_columns(as_frame(x), settings, "The table")[1]
        if not isinstance(spec, dict):
            return stated
        columns = {name: "category" if part.dtype == tf.string else "number" for name, part in spec.items()}
        columns |= {name: "date" for name, kind in self.settings.file_columns.items() if kind == "date"}
        update = {"columns": columns, "other_columns": "ignore"}
        # A lone network may yet be put behind `as_member`. A pool is served as it is.
        if is_pool(model) and not all(map(forms.takes_infinity, model.members)):
            update["infinity"] = "refuse"
        return self.settings.model_copy(update=update)

    def inputs_for(self, model: keras.Model, x: Any, value_range: Range | None) -> Inputs:
        settings = self._for_inputs(model)
        if not hasattr(x, "keys") and np.ndim(x) == 2 and not isinstance(forms.checked_spec(model), dict):
            # The model was made for exactly this matrix: none of its columns is an id to leave out.
            settings = TableSettings(columns=dict.fromkeys(reader.positional_names(np.shape(x)[1]), "number"))
        if not all(map(forms.takes_infinity, members_of(model))):
            settings = settings.model_copy(update={"infinity": "refuse"})
        frame = as_frame(x)
        columns = TableReader(settings).convert(frame).x
        # The model is audited on the strings that it would be given, spaces and all.
        for name, column in columns.items():
            if column.dtype == object:
                given = frame[find_column(frame, name, "The table")].to_numpy(object)
                columns[name] = np.where([isinstance(cell, str) for cell in given], given, column)
        return forms.fed(model, columns)

    def as_member(
        self, model: keras.Model, x: Columns, y: np.ndarray, value_range: Range | None
    ) -> keras.Model:
        if encoding_layer(model):
            return model
        if leaves_layer(model):
            return on_columns(model, _encoder(x, self.settings, raw=True), x)
        codes = forms.Codes.of(model, x, but=[name for name, column in x.items() if column.dtype != object])
        return forms.behind_columns(codes.in_front_of(model) if codes else model, x, self.settings.spelling)


PARTS = base.Parts(TableReader, TableBuilder, TableThreatBuilder, TableServing, TableAdapter)

"""The rows that an attacker can make, as a box of what a member's network reads. Relations are left out, which
only makes the box larger."""

from collections.abc import Sequence
from functools import partial

import keras
import numpy as np
import tensorflow as tf

from mtd_tf.core import inputs
from mtd_tf.core.inputs import Inputs
from mtd_tf.defense.classifiers import as_tensors, input_spec, scores_of
from mtd_tf.defense.member import as_member
from mtd_tf.modalities.table.members.forms import in_form_of
from mtd_tf.modalities.table.members.layers import EncodeColumns
from mtd_tf.modalities.table.reading.reader import Columns
from mtd_tf.modalities.table.threat.allowed import AllowedRows
from mtd_tf.modalities.table.threat.rules import LARGEST, Span
from mtd_tf.modalities.table.threat.view import encoding_layer
from mtd_tf.threats.base import ENCODING_ERROR, Cover, NoProof, TrainingSpace
from mtd_tf.threats.geometry import LinfRegion, Region


class CoveredRows(AllowedRows):
    """The allowed rows as proofs need them."""

    def cover(self, member: keras.Model, x: Inputs) -> Cover:
        columns = self._columns(x)
        spans = self._spans(columns)
        for name in self._derived:
            far = np.full_like(columns[name], LARGEST)
            spans[name] = Span(np.nan_to_num(columns[name]), -far, far, np.ones(len(far), bool), False)
        if (encoder := encoding_layer(member)) is None:
            return self._cover_of_numbers(member, columns, spans)
        if encoder.raw:
            raise NoProof("bounds on layers do not pass through trees")
        return self._cover_of_encoded(member, encoder, x, spans)

    def interval_space(self, member: keras.Model) -> TrainingSpace:
        """The part of `member` behind the cover, with all the columns that may change moving at once."""
        parts = as_member(member)
        if parts is None or encoding_layer(member) is None:
            raise NoProof("on a table it takes the built-in architectures")

        def region(x: Inputs, share: float) -> Region:
            cover = self.cover(member, x)
            return LinfRegion(cover.centre, cover.low, cover.high, (cover.high - cover.low) / 2).shrunk(share)

        return TrainingSpace(parts.body, region)

    def _cover_of_encoded(
        self, member: keras.Model, layer: EncodeColumns, x: Inputs, spans: dict[str, Span]
    ) -> Cover:
        parts, slots, columns = as_member(member), layer.schema.slots(), self._columns(x)
        assert parts is not None
        hulls = {name: span.hull() for name, span in spans.items()}
        edges = ({name: hull[end].astype(np.float32) for name, hull in hulls.items()} for end in (0, 1))
        blanks = {name: np.where(span.may_blank, np.nan, columns[name]) for name, span in spans.items()}
        # Each number is encoded on its own and in order, so its extremes lie at the ends of its span.
        rows = inputs.join([in_form_of(x, columns | changed) for changed in ({}, *edges, blanks)])
        encoded = np.reshape(parts.encoder(as_tensors(rows)), (4, inputs.count(x), len(slots)))
        low, high = encoded.min(axis=0), encoded.max(axis=0)
        choices = {name: {*map(layer.schema.key, values)} for name, values in self._choices.items()}
        lengths = np.full(len(slots), np.inf)
        for place, (name, role, category) in enumerate(slots):
            if role == "position":
                error = ENCODING_ERROR * (low[:, place] < high[:, place])
                low[:, place], high[:, place] = low[:, place] - error, high[:, place] + error
                if layer.linear and (width := layer.schema.numbers[name].width):
                    lengths[place] = self.epsilon * (self.schema.numbers[name].width or 1.0) / width
            elif name in choices:
                low[:, place] = 0
                may_choose = self.is_free(name) or layer.schema.key(category) in choices[name]
                high[:, place] = np.maximum(high[:, place], may_choose)
        owners = self._owners_of([name for name, *_ in slots])
        length = lengths if self.space.linear else None
        network = partial(scores_of, parts.body)
        return Cover(network, tf.float32, encoded[0], low, high, self._limit, owners, length)

    def _cover_of_numbers(self, member: keras.Model, columns: Columns, spans: dict[str, Span]) -> Cover:
        """For a user's own network."""
        spec, names = input_spec(member), list(columns)
        kinds = {part.dtype for part in tf.nest.flatten(spec)} if spec is not None else {tf.float32}
        if self.schema.categories or kinds != {tf.float32}:
            raise NoProof("bounds reach a network of your own only if it takes a table as floats")
        centre = np.stack([*columns.values()], axis=1)
        if not np.isfinite(centre).all() or any(s.may_blank.any() or s.infinities for s in spans.values()):
            raise NoProof(
                "a network of your own may be sent missing, infinite or derived numbers, which have no bounds"
            )
        hulls = [spans[name].hull() if name in spans else (columns[name],) * 2 for name in names]
        low, high = (np.stack(ends, axis=1).astype(np.float32) for ends in zip(*hulls, strict=True))

        def network(matrix: tf.Tensor) -> tf.Tensor:
            if not isinstance(spec, dict):
                return scores_of(member, matrix)
            cells = dict(zip(names, tf.unstack(matrix, axis=1), strict=True))
            shaped = {name: tf.reshape(cells[name], (-1, *spec[name].shape[1:])) for name in spec}
            return scores_of(member, shaped)

        widths = np.array([self.schema.numbers[name].width or 1.0 for name in names])
        length = self.epsilon * widths if self.space.linear else None
        return Cover(network, tf.float32, centre, low, high, self._limit, self._owners_of(names), length)

    def members_reached(self, members: Sequence[keras.Model], changed: int | None = None) -> int:
        """A member that reads a derived column, or whose columns are unknown, is reached by any change."""
        layers = [*map(encoding_layer, members)]
        shares = [set(layer.schema.names) for layer in layers if layer is not None]
        shares = [share for share in shares if not share & set(self._derived)]
        readers = [sum(not share.isdisjoint(names) for share in shares) for names in self._sent.values()]
        busiest = sorted(readers, reverse=True)[: changed or self.most]
        return len(members) - len(shares) + min(len(shares), sum(busiest))

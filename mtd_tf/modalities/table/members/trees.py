"""Members made of trees: from forests to a member, and back."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import keras
import numpy as np
import pandas as pd

from mtd_tf.core.errors import InputError
from mtd_tf.core.inputs import Inputs
from mtd_tf.data.sheets import find_column
from mtd_tf.defense.member import Member, as_member
from mtd_tf.modalities.table.members.forms import to_columns
from mtd_tf.modalities.table.members.tree_layers import AddLeaves, Leaves, leaves_layer
from mtd_tf.modalities.table.reading.reader import Columns
from mtd_tf.modalities.table.threat.space import Space
from mtd_tf.trees.forest import Forest, side_by_side

_FACTS = ("feature", "threshold", "gap_left", "value")


def raw_features(space: Space, x: Inputs) -> np.ndarray:
    """What `EncodeColumns(raw=True)` gives for the schema of `space`."""
    schema = space.schema
    columns = to_columns(x, schema.names)
    parts = [columns[name] for name in schema.numbers] + [np.isnan(columns[name]) for name in schema.flagged]
    for name, known in schema.categories.items():
        parts.append(space.codes(name, columns[name])[:, None] == np.arange(len(known)))
    return np.column_stack(parts).astype(np.float32)


def tree_member(
    encoder: keras.Model, forests: Sequence[Forest], name: str, benign: int | None = None
) -> Member:
    """A member that answers as one forest does, or as the more alarmed of two, if a class is `benign`."""
    return Member(encoder, _body(forests, encoder.output.shape[1], None, benign), name)


def tree_network(forest: Forest, width: int, columns: list[str] | None) -> keras.Model:
    """A user's trees as a model of the matrix that they were fitted on."""
    return _body([forest], width, columns, None)


def on_columns(network: keras.Model, encoder: keras.Model, x: Columns) -> Member:
    """A `tree_network` as a member behind `encoder`. Its features are found by name, or else by their order."""
    leaves, width, numbers = (
        leaves_layer(network),
        network.input.shape[1],
        [*encoder.layers[-1].schema.numbers],
    )
    assert leaves is not None
    if leaves.columns is None and len(x) != width:
        raise InputError(
            f"Your trees take {width} columns without names, and the data has {len(x)}: {', '.join([*x][:30])}. "
            "Set each column to `number` or `ignore` in table.columns."
        )
    known = pd.DataFrame(columns=[*x])
    names = [find_column(known, name, "For your trees, the table's input") for name in leaves.columns or x]
    if texts := [name for name in names if name not in numbers]:
        raise InputError(f"Your trees take numbers, but these columns hold categories: {texts}.")
    forest, places = leaves.forest(), np.array([*map(numbers.index, names), -1])
    forest = replace(forest, feature=places[forest.feature], base=network.layers[-1].bases[0])
    return tree_member(encoder, [forest], "your_trees")


def _body(
    forests: Sequence[Forest], width: int, columns: list[str] | None, benign: int | None
) -> keras.Model:
    features, leaves = keras.Input((width,)), Leaves.of(side_by_side(forests), columns)
    sizes, bases = [len(forest.roots) for forest in forests], [forest.base.tolist() for forest in forests]
    return keras.Model(
        features, AddLeaves(sizes, bases, benign, name="logits")(leaves(features)), name="body"
    )


def forests_of(member: keras.Model) -> list[Forest] | None:
    """The forests of a member, which read the slots of its encoder. `None` for a network.

    A detector has two, of which the first is hardened. Each scores class 0 as zero, and the member answers as the
    one that is further from the benign class, which is `member.body.layers[-1].benign`.
    """
    parts = as_member(member)
    if parts is None or (leaves := leaves_layer(parts.body)) is None:
        return None
    total, whole = parts.body.layers[-1], leaves.forest()
    edges = np.append(whole.roots, len(whole.feature))[np.cumsum([0, *total.sizes])]
    return [_part(whole, *span, base) for span, base in zip(pairwise(edges), total.bases, strict=True)]


def _part(whole: Forest, start: int, stop: int, base: np.ndarray) -> Forest:
    """The trees whose nodes lie in that range."""
    nodes, roots = slice(start, stop), whole.roots[(start <= whole.roots) & (whole.roots < stop)]
    links = {"roots": roots - start, "left": whole.left[nodes] - start, "right": whole.right[nodes] - start}
    return replace(whole, base=base.astype(float), **links, **{n: getattr(whole, n)[nodes] for n in _FACTS})

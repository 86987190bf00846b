"""What the rest of the toolkit asks of a kind of data."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

import keras
import numpy as np
import pandas as pd
import tensorflow as tf

from mtd_tf.core.inputs import Inputs
from mtd_tf.core.section import Section
from mtd_tf.threats.base import Threat
from mtd_tf.threats.settings import ThreatSettings

Settings = TypeVar("Settings", bound=Section)

Range = tuple[float, float]

# From the encoder's output to the last hidden features. The logits are added for it.
Architecture = Callable[[keras.KerasTensor], keras.KerasTensor]


@dataclass(frozen=True)
class Rows:
    """What a reader found."""

    x: Inputs
    settings: Section
    """The modality's settings with everything that was inferred filled in. With them, the reader brings
    other files to the same form."""
    labels: np.ndarray | None = None
    """Each row's label, as text."""
    label_column: str | None = None
    part: np.ndarray | None = None
    """"train", "validation" or "test" for each row, where the source has its own split."""
    groups: np.ndarray | None = None
    """Rows of one group, such as a patient, stay in one split."""
    ids: pd.DataFrame | None = None
    """Columns that `predict` writes before each label, such as the file's name."""
    details: pd.DataFrame | None = None
    """Whatever else is known of each labelled row, such as its source."""
    classes: list[str] | None = None
    """The classes in order, where the source lists them."""
    split_column: str | None = None
    """The column of `details` that `part` came from."""
    group_column: str | None = None
    """The column of `details` that `groups` came from."""


@dataclass(frozen=True)
class Signature:
    """One way to call an export."""

    specs: dict[str, tf.TensorSpec]
    """The request's inputs, by name."""
    prepare: Callable[[dict[str, tf.Tensor]], Any]
    """In the graph: checks a request, and gives the members' raw input."""
    request: Callable[[Inputs], dict[str, np.ndarray]]
    """From raw inputs to a request."""


class Modality(ABC, Generic[Settings]):
    """A kind of data, with its section of the config."""

    name: ClassVar[str]
    architectures: ClassVar[Mapping[str, Architecture]]

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    @abstractmethod
    def read(self, path: Path, *, labelled: bool, label: str | None = None) -> Rows:
        """Reads a user's file or folder. Without `labelled`, every row is kept, in order."""

    @abstractmethod
    def adopt(self, x: Any) -> Rows:
        """Checks inputs that are already in memory, and brings them to raw form. Every row is kept."""

    def adopt_for_training(self, x: Any) -> tuple[Rows, np.ndarray | None]:
        """As `adopt`, but it may leave out a few unusable inputs. If it does, it also marks those it kept."""
        return self.adopt(x), None

    def declared_inputs(self) -> list[str]:
        """The columns that the settings name as inputs."""
        return []

    def setting_aside(self, rows: Rows, column: str) -> Rows:
        """`rows` without a column that describes them, such as their group, unless it is a declared input."""
        return rows

    def fitted_on(self, x: Inputs, y: np.ndarray) -> Modality:
        """This modality, told the labelled training data. A threat for text is defined from it."""
        return self

    def settings_for(self, model: keras.Model) -> Settings:
        """The settings that make `read` and `adopt` give inputs of a ready model's size and columns."""
        return self.settings

    def feed(self, model: keras.Model, x: Any, y: np.ndarray, value_range: Range | None) -> Inputs:
        """Inputs in memory, in exactly the form that a ready model takes. This is what gets audited."""
        return self.adopt(x).x

    def adapt(self, model: keras.Model, x: Inputs, y: np.ndarray, value_range: Range | None) -> keras.Model:
        """A user's network as a member: with the same weights, behind this modality's raw input."""
        return model

    @abstractmethod
    def summary(self) -> str:
        """The inputs in a few words, once the settings are filled in."""

    @abstractmethod
    def defaults(self, x: Inputs, y: np.ndarray) -> dict[str, Any]:
        """The part of a config that suits this training data: at least `threat.epsilon` and
        `pool.architectures`. Whatever the user set wins."""

    @abstractmethod
    def encoder(self, x: Inputs, y: np.ndarray, *, slot: int, keyed: bool, shared: bool) -> keras.Model:
        """A model named "encoder" from raw input to floats, fitted on this training data alone.

        `slot` is the member's place in the pool, for encoders that vary among members. A `shared` encoder
        is frozen, and comes out the same for every slot and seed.
        """

    @abstractmethod
    def threat(self, settings: ThreatSettings, x: Inputs, model: keras.Model | None = None) -> Threat:
        """The threat that `settings` describe. `x` is the training data. Where that is not at hand, `x` is
        the audited data and `model` is given, whose members may know more of it."""

    def augment(self, x: Inputs, rng: np.random.Generator) -> Inputs:
        """A random variation of training inputs that keeps their labels."""
        return x

    @abstractmethod
    def signatures(self, spec: Any) -> dict[str, Signature]:
        """An export's signatures, for members of the given input spec. The first is `serving_default`."""

    @abstractmethod
    def specimen(self, spec: Any) -> Inputs:
        """A few valid, varied raw inputs that hold no user data: to check and warm up an export."""


def demand(condition: tf.Tensor, message: str, value: Any) -> Any:
    """In a graph: gives `value`, but fails the request with `message` unless `condition` holds throughout."""
    with tf.control_dependencies([tf.debugging.Assert(tf.reduce_all(condition), [message])]):
        return tf.nest.map_structure(tf.identity, value)


def demand_shape(x: tf.Tensor, shape: tuple[int, ...], name: str) -> tf.Tensor:
    """In a graph: refuses a request unless each row has `shape`. TF Serving does not check this itself."""
    # Hides the declared shape from the graph optimiser, which would fold the check away.
    unknown = tf.raw_ops.PlaceholderWithDefault(input=x, shape=None)
    found = tf.concat([tf.shape(unknown)[1:], tf.fill([len(shape) + 1], -1)], 0)[: len(shape) + 1]
    message = f"`{name}` must have the shape {['rows', *shape]}.".replace("'", "")
    fits = tf.reduce_all(found == [*shape, -1]) & (tf.rank(unknown) > 0)
    return tf.ensure_shape(demand(fits, message, unknown), (None, *shape))

"""The interfaces of a modality's parts."""

import re
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType
from typing import Any, ClassVar, Generic, TypeVar

import keras
import numpy as np
import tensorflow as tf

from mtd_tf.core.inputs import Inputs
from mtd_tf.core.section import Section
from mtd_tf.data.rows import Rows
from mtd_tf.data.settings import DateOrder
from mtd_tf.defense.member import Member, build_member
from mtd_tf.serving.signature import Signature
from mtd_tf.serving.watching import plain_fingerprint
from mtd_tf.threats.base import Threat
from mtd_tf.threats.settings import ThreatSettings
from mtd_tf.training.fitting import History
from mtd_tf.training.member import MemberJob, MemberPlan

Settings = TypeVar("Settings", bound=Section)

Range = tuple[float, float]
GivenThreat = Threat | ThreatSettings

# From the encoder's output to the last hidden features. The logits are added for it.
Architecture = Callable[[keras.KerasTensor], keras.KerasTensor]

_PLAIN_NAME = re.compile(
    r"(?!body|cast|column_|encode|fill_numbers|get_item|identity|keep_columns|reshape|spell_categories)[A-Za-z]\w*",
    re.ASCII,
)
# An input cannot be named "mg/dl", or like another layer. Keras warns of the stand-in, but goes by the keys.
warnings.filterwarnings("ignore", r"(?s)When providing `inputs` as a dict.*has name 'column_\d+'")


@dataclass(frozen=True)
class Part(Generic[Settings]):
    """A part of a modality, bound to that modality's section of the config."""

    settings: Settings
    fitted: Any = None
    """What `Parts.fit` made of the training data."""
    benign: int | None = None
    """The number of the class that raises no alarm, if one is named."""
    classes: Sequence[str] = ()
    """The names of the classes. A `MemberBuilder` is given them, and so is the `Reader` of a trained run."""


class Reader(Part[Settings], ABC):
    """Brings files and data in memory to the raw form that members take."""

    has_columns: ClassVar[bool] = False
    """Whether other columns than the inputs may name a row's split or group."""

    @abstractmethod
    def read(self, path: Path, *, labelled: bool, label: str | None = None) -> Rows:
        """Reads a user's file or folder. Without `labelled`, every row is kept, in order."""

    @abstractmethod
    def convert(self, x: Any) -> Rows:
        """Checks and converts inputs in memory. Every row is kept."""

    @abstractmethod
    def summary(self) -> str:
        """The inputs in a few words, once the settings are filled in."""

    def read_in_chunks(self, path: Path) -> Iterator[Rows]:
        """The rows that `read` gives without labels, in order, a bounded number at a time. The settings are those
        of a trained run. An error may come after earlier chunks were given."""
        yield self.read(path, labelled=False)

    def convert_for_answers(self, x: Any) -> Rows:
        """As `convert`, but it may mark inputs as `too_long` in place of an error. So may `read_in_chunks`."""
        return self.convert(x)

    def convert_for_training(self, x: Any) -> tuple[Rows, np.ndarray | None]:
        """As `convert`, but it may leave out unusable inputs. It then also gives a mask of those it kept."""
        return self.convert(x), None

    def declared_inputs(self) -> list[str]:
        """The columns that the settings name as inputs."""
        return []

    def date_order(self, column: str) -> DateOrder | None:
        """The order of day, month and year that the settings give a column."""
        return None

    def without_counters(self, rows: Rows) -> Rows:
        """Labelled `rows` without the columns that only number them, unless those are declared inputs."""
        return rows

    def without_column(self, rows: Rows, column: str) -> Rows:
        """`rows` without a column that describes them, such as their group, unless it is a declared input."""
        return rows

    def settings_for_partitions(self, x: Inputs, column: str | None) -> list[Settings]:
        """Settings under which no row of `x` changes how the others are read, and the `column` that names a row's
        source is no input. The first that can read the data is taken. Empty if the present ones will do."""
        return []


def bodies_by_name(names: Sequence[str], module: ModuleType, others: str) -> dict[str, Architecture]:
    """The functions of those names in `module`. The rest are in the dict `"module:name"`, imported on first use."""

    def other(name: str) -> Architecture:
        return lambda x: resolve_name(others)[name](x)

    return {name: vars(module).get(name) or other(name) for name in names}


class MemberBuilder(Part[Settings], ABC):
    """Gives the encoder, the architectures and the training recipe of new members."""

    architectures: ClassVar[Mapping[str, Architecture]]
    for_intervals: ClassVar[Sequence[str]] = ()
    """The architectures that interval training takes by default, where the usual ones prove little."""
    undefended_forms: ClassVar[Mapping[str, str]] = {}
    """For each architecture that is a defense in itself, the ordinary one that the undefended model gets."""
    trial_keys: ClassVar[tuple[str, ...]] = ()
    """The settings that `choose` may decide. There is no trial if a config states any of them."""

    @abstractmethod
    def defaults(self, x: Inputs, y: np.ndarray) -> dict[str, Any]:
        """Config values that suit this training data: at least `threat.epsilon` and `pool.architectures`."""

    @abstractmethod
    def encoder(self, x: Inputs, y: np.ndarray, *, keyed: bool, shared: bool) -> keras.Model:
        """A model from raw input to floats, fitted on this training data alone.

        A `shared` encoder is frozen, and comes out the same for every seed.
        """

    def defaults_under(self, threat: ThreatSettings, x: Inputs) -> dict[str, Any]:
        """Config values for a new run that follow from what its config says of the threat. They replace `defaults`."""
        return {}

    def architecture(self, name: str, encoder: keras.Model) -> Architecture:
        """The body of that name, to go behind `encoder`."""
        return self.architectures[name]

    def recipe(self, architectures: Sequence[str], x: Inputs) -> dict[str, Any]:
        """The `training` values that depend on the pool's architectures. They replace those of `defaults`."""
        return {}

    def pool_recipe(
        self, networks: Sequence[str] | None, x: Inputs, y: np.ndarray, *, pretrained: bool
    ) -> dict[str, Any]:
        """Config values for an ordinary pool of these `networks`, or of whichever suit. Surrogates go without."""
        return {}

    def member(self, plan: MemberPlan) -> keras.Model:
        """An untrained member."""
        encoder = self.encoder(plan.x, plan.y, keyed=plan.keyed, shared=plan.shared)
        return build_member(encoder, self.architecture(plan.architecture, encoder), plan.classes, plan.name)

    def choose(self, job: MemberJob) -> dict[str, Any]:
        """Values for `trial_keys` that do better than the defaults in a trial on the job's data."""
        return {}

    def fit_without_gradients(self, job: MemberJob, threat: Threat) -> tuple[keras.Model, History] | None:
        """A trained member and its history, if the job is for one that gradient descent does not train."""
        return None

    def owners(self, x: Inputs) -> np.ndarray | None:
        """For `pool.split`: a number for each feature, which those share that a caller sends as one value."""
        return None

    def readers(self, members: Sequence[keras.Model]) -> list[int]:
        """How many members of a split pool read each value that a caller sends, the highest counts first."""
        return [1] * len(members)

    def feature_radius(self, members: Sequence[keras.Model], radius: np.ndarray) -> np.ndarray:
        """From how many members of a split pool may change, to how many of the values that a caller sends may."""
        return np.minimum(radius, np.searchsorted(np.cumsum(self.readers(members)), radius, "right"))

    def narrowed(self, x: Inputs, features: np.ndarray) -> Inputs:
        """For `pool.split`: the inputs with only the features of those numbers."""
        raise NotImplementedError

    def widened(self, member: Member, x: Inputs, features: np.ndarray) -> Member:
        """A member that was trained on `narrowed` inputs, as one of whole inputs like `x`."""
        raise NotImplementedError

    def surrogate(self, x: Inputs, y: np.ndarray, classes: int, slot: int) -> keras.Model | None:
        """A trained model for an attacker, where there is a quicker way to one than training a member."""
        return None

    def surrogate_recipe(self, members: Sequence[keras.Model]) -> tuple[list[str], dict[str, Any]] | None:
        """Architectures and `training` values for surrogates, where those of `defaults` are unlike `members`."""
        return None

    def augment(self, x: Inputs, rng: np.random.Generator) -> Inputs:
        """A random variation of training inputs that keeps their labels."""
        return x

    def augment_labelled(self, x: Inputs, y: np.ndarray, rng: np.random.Generator) -> Inputs:
        """As `augment`, for variations that depend on the class."""
        return self.augment(x, rng)

    def class_weights(self) -> np.ndarray | None:
        """For each class, a factor on how often training draws it where `training.balance` is above 0."""
        return None


class ThreatBuilder(Part[Settings], ABC):
    """Says what an attacker may change."""

    @abstractmethod
    def build(self, settings: ThreatSettings, x: Inputs, model: keras.Model | None = None) -> Threat:
        """The threat that `settings` describe. `x` is the training data. Where that is not at hand, `x` is
        the audited data and `model` is given, whose members may know more of it."""


class Serving(Part[Settings], ABC):
    """Defines an export's inputs."""

    @abstractmethod
    def signatures(self, spec: Any) -> dict[str, Signature]:
        """An export's signatures, for members of the given input spec. The first is `serving_default`."""

    @abstractmethod
    def sample_inputs(self, spec: Any) -> Inputs:
        """A few valid, varied raw inputs that hold no user data: to check and warm up an export."""

    def example_input(self, spec: Any, x: Inputs) -> Inputs:
        """Raw inputs, of which the first becomes `request.json`. It may resemble the training inputs `x`, which
        are `None` if the data is gone, but must copy none."""
        return self.sample_inputs(spec)

    def boolean_words(self, model: keras.Model) -> dict[str, tuple[str, str]]:
        """For each input of strings that is yes or no: the words that the model knows for false and for true."""
        return {}

    def fingerprint(self, x: Any) -> tf.Tensor:
        """In a graph: up to some hundreds of floats for each raw input, which are close for near-repeats."""
        return plain_fingerprint(x)


class StandIn(keras.Model):
    """A Keras model with the raw inputs of one that can only be queried, so that a modality reads both alike.

    Args:
        queried: Gives that model, a `subjects.black_box.BlackBox`. Keras would search the object itself for weights.
    """

    def __init__(self, specs: Any, queried: Callable[[], Any]) -> None:
        raw = placeholders_for(specs)
        with warnings.catch_warnings():  # A column's name may be one that no layer can have.
            warnings.filterwarnings("ignore", "When providing `inputs` as a dict")
            super().__init__(raw, tf.nest.map_structure(lambda x: keras.layers.Identity()(x), raw))
        self.queried = queried


def placeholders_for(specs: Any, taken: str = "") -> Any:
    """Keras inputs for `specs`, whose keys may be any text. None of them is named `taken`."""

    def placeholder(spec: tf.TensorSpec, name: str) -> keras.KerasTensor:
        return keras.Input(spec.shape[1:], dtype=spec.dtype.name, name=name)

    if isinstance(specs, tf.TensorSpec):
        return placeholder(specs, "inputs")
    if not isinstance(specs, dict):
        numbers = count()
        return tf.nest.map_structure(lambda spec: placeholder(spec, f"column_{next(numbers)}"), specs)
    plain = {name for name in specs if _PLAIN_NAME.fullmatch(str(name)) and name != taken}
    names = {name: name if name in plain else f"column_{place}" for place, name in enumerate(specs)}
    return {name: placeholder(spec, names[name]) for name, spec in specs.items()}


class Adapter(Part[Settings]):
    """Fits a user's own network to the modality. By default, the network must take the raw inputs."""

    takes_files: ClassVar[bool] = False
    """Whether a model of strings that can only be queried is sent each input as an encoded file."""

    def settings_for_queries(self) -> Settings:
        """The settings with which the reader gives inputs to a model whose form is unknown."""
        return self.settings

    def settings_for_path(self, path: Path) -> Settings:
        """The settings, with whatever the model left open taken from the files that it is audited on."""
        return self.settings

    def settings_for(self, model: keras.Model, x: Any = None) -> Settings:
        """The settings with which the reader gives inputs of the model's size and columns."""
        return self.settings

    def range_for(
        self, model: keras.Model, xs: Sequence[Any], y: np.ndarray, threat: GivenThreat, *, is_stated: bool
    ) -> Range | None:
        """The range of the values that the model takes. It asks in an error where the unit of epsilon is unclear.

        Args:
            xs: The test inputs, whose labels are `y`, and then any training inputs.
            is_stated: Whether the user chose this modality.
        """
        return threat.range if isinstance(threat, ThreatSettings) else getattr(threat, "value_range", None)

    def inputs_for(self, model: keras.Model, x: Any, value_range: Range | None) -> Inputs | None:
        """Inputs in memory as the model takes them, or `None` where that is the reader's raw form."""
        return None

    def as_member(
        self, model: keras.Model, x: Inputs, y: np.ndarray, value_range: Range | None
    ) -> keras.Model:
        """The network with the same weights, behind this modality's raw input."""
        return model


@dataclass(frozen=True)
class Parts:
    """The classes that implement a modality."""

    reader: type[Reader]
    builder: type[MemberBuilder]
    threat: type[ThreatBuilder]
    serving: type[Serving]
    adapter: type[Adapter] = Adapter
    fit: Callable[[Inputs, np.ndarray], Any] = lambda x, y: None
    """From labelled training data to what the parts need of it, such as the corpus behind word swaps."""

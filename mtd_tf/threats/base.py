"""The two kinds of threat: continuous ones project, discrete ones list edits. Either may give bounds a cover."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from mtd_tf.core import inputs
from mtd_tf.core.inputs import Inputs
from mtd_tf.threats.geometry import Region
from mtd_tf.threats.scenes import Scenes
from mtd_tf.trees.forest import TreeModel
from mtd_tf.trees.search import Budget

ENCODING_ERROR = 1e-6
"""How far rounding may take an encoded number, from 0 to 1, off its curve."""
_PRICES = np.geomspace(1 / 64, 1, 7)
Cuts = Sequence[np.ndarray | None]
"""What a model can tell apart in each column of its input, or `None` for a column where that is unknown. For
numbers: the ascending values at which its scores may change. For categories: those that it knows."""


@dataclass(frozen=True)
class ColumnChoices:
    """A column's *cells*: sets of values within which a model cannot tell one from another."""

    values: dict[int, np.ndarray]
    """(rows, cells): the allowed value in each cell that is nearest to the row's. The key is a place among
    `inputs.flat_columns`, of which a one-hot group has several."""
    is_allowed: np.ndarray
    """(rows, cells)"""
    start: np.ndarray
    """The cell that each row is in."""


@dataclass(frozen=True)
class Choices:
    """Covers every allowed input of some rows, by one choice for each column within the budgets."""

    columns: Sequence[ColumnChoices]
    budgets: Sequence[Budget] = ()
    """Their costs have a row for each input, with the cells of all columns side by side."""
    mended: Callable[[Inputs, Inputs], Inputs] = lambda x, chosen: chosen
    """It may cover more than is allowed. This gives allowed inputs near those that were chosen for `x`."""


class NoProof(Exception):
    """The model cannot be bounded. The message completes "There is no proof, because ..." or, if the `op` is
    given, "Its layer ..."."""

    def __init__(self, reason: str, op: tf.Operation | None = None) -> None:
        super().__init__(reason)
        self.op = op


@dataclass(frozen=True)
class Cover:
    """A box around each row, which a shared budget may cut. It may hold more than the threat allows, never less."""

    network: Callable[[tf.Tensor], tf.Tensor]
    """In a graph: from a point of the box, in `dtype`, to the member's scores."""
    dtype: tf.DType
    centre: np.ndarray
    """The clean inputs. Like the edges, they are float32."""
    low: np.ndarray
    high: np.ndarray
    most: int | None = None
    """How many features of a row may change."""
    owners: np.ndarray | None = None
    """With `most`: the feature of each value of a flattened row, or -1 for a value that does not count."""
    length: np.ndarray | float | None = None
    """The L2 budget, in the unit of each value of a flattened row. It is infinite for one that does not count."""

    def take(self, rows: np.ndarray | slice) -> Self:
        return replace(self, centre=self.centre[rows], low=self.low[rows], high=self.high[rows])

    def least(self, slope: np.ndarray, origin: np.ndarray) -> np.ndarray:
        """For each row, a lower bound on `sum(slope * (z - origin))` over its points `z`."""
        slope, origin, centre, low, high = (
            array.reshape(len(array), -1).astype(float)
            for array in (slope, origin, self.centre, self.low, self.high)
        )
        down, up = np.minimum(low - centre, 0), np.maximum(high - centre, 0)
        harm = np.minimum(slope * down, slope * up)
        bounds = [harm.sum(axis=1)]
        if self.most is not None and self.owners is not None:
            by_feature = np.zeros((self.owners.max() + 2, len(harm)))
            np.add.at(by_feature, self.owners, harm.T)
            bounds.append(by_feature[-1] + np.sort(by_feature[:-1], axis=0)[: self.most].sum(axis=0))
        if self.length is not None:
            # Weak duality: whatever the price on a squared change, paying it in place of the budget is a bound.
            reach = np.linalg.norm(slope * (harm < 0) * np.nan_to_num(self.length, posinf=0), axis=1)
            for price in _PRICES[:, None] * np.maximum(reach, 1e-30) / 2:
                each = price[:, None] / np.square(self.length)
                change = np.clip(-slope / np.maximum(2 * each, 1e-200), down, up)
                paid = slope * change + each * change**2 - ENCODING_ERROR * np.abs(slope) * (harm < 0)
                bounds.append(paid.sum(axis=1) - price * (1 + 1e-5))
        return (slope * (centre - origin)).sum(axis=1) + np.max(bounds, axis=0)


@dataclass(frozen=True)
class Changes:
    """Candidates for one input, made only as they are asked for. `Threat.allows` still judges each."""

    size: int
    """How many there are, at most."""
    batches: Iterator[Inputs]
    are_allowed: bool = False
    """Whether they are made within the threat, so that only those that do harm need judging."""


class Threat(ABC):
    """What an attacker may do to a raw input. `allows` is the one judge of that."""

    epsilon: float
    norm: str
    """What `distortion` measures, such as "linf" or "edits"."""
    exempt: int | None = None
    """A class whose inputs never change, since nobody gains by raising an alarm against themselves."""

    def attackers(self, y: np.ndarray) -> np.ndarray:
        """For each label, whether that input may change."""
        return np.not_equal(y, -1 if self.exempt is None else self.exempt)

    @abstractmethod
    def describe(self) -> str:
        """Completes "The attacker may ...", in plain words."""

    def in_brief(self) -> str:
        """As `describe`, without the fine print."""
        return self.describe()

    @abstractmethod
    def allows(self, x: Inputs, x_adv: Inputs) -> np.ndarray:
        """For each row, whether `x_adv` is a valid input within the budget around `x`."""

    @abstractmethod
    def distortion(self, x: Inputs, x_adv: Inputs) -> np.ndarray:
        """For each row, the size of the change in the unit of `epsilon`."""

    @abstractmethod
    def scaled(self, factor: float) -> Self | None:
        """The same threat with `factor` times the budget, or `None` if that allows nothing."""

    @abstractmethod
    def unbounded(self, x: Inputs) -> Self:
        """A threat so wide that it can turn any of `x` into an input of another class."""

    def within_reach(self, x: Inputs) -> np.ndarray:
        """Marks the rows that an attack under `unbounded` can change throughout."""
        return np.ones(inputs.count(x), bool)

    @abstractmethod
    def sample(self, x: Inputs, rng: np.random.Generator) -> Inputs:
        """A random allowed change to each row."""

    @property
    def most_scale(self) -> float:
        """The factor on the budget beyond which an input may no longer look like its label, if one is known."""
        return np.inf

    @property
    def budget_words(self) -> str:
        """What `epsilon` stands for, as the label of an axis."""
        return "budget (epsilon)"

    def check_uses_epsilon(self) -> None:
        """For an epsilon that the user asked for: raises an `InputError` if it changes nothing."""
        return

    def as_stored_in(self, model: keras.Model) -> Self:
        """With the definitions that `model` keeps from its training, where those may differ between machines."""
        return self

    def without_training_data(self, model: keras.Model) -> Self:
        """The same threat, for one that was built around the audited inputs: `describe` must then say so."""
        return self

    @property
    def surface(self) -> "Threat":
        """The threat in whose search space gradients are taken."""
        return self

    def column_names(self) -> Sequence[str]:
        """The names of an input's columns, where it has any."""
        return ()

    def repair_for(self, answers: Callable[[Inputs], bool], x: Inputs) -> Callable[[Inputs], Inputs]:
        """For a model that `answers` the inputs `x`: a function that replaces the allowed values which it refuses."""
        return lambda rows: rows

    def every_change(self, row: Inputs, cuts: Cuts | None = None) -> Changes | None:
        """Every input that is allowed around `row`, a batch of one; or `None` if they cannot be listed.

        With `cuts`, one allowed input may stand for all those that the model cannot tell from it.
        """
        return None

    def choices(self, x: Inputs, cuts: Cuts) -> Choices | None:
        """What each column of `x` may become, as far as a model with those cuts can tell. `None` if it may become
        anything in a column that has none."""
        return None

    def trees(self, member: keras.Model, x: Inputs) -> TreeModel | None:
        """The trees that `member` is made of, if it is, for inputs in the form of `x`."""
        return None

    def cover(self, member: keras.Model, x: Inputs) -> Cover:
        """A set that holds every allowed input around `x`, for bounds on `member`. Its network suits any budget."""
        raise NoProof("bounds are for images, signals and tables, in one input")

    def scenes(self) -> Scenes | None:
        """For a physical threat: what hardening draws from."""
        return None

    def lone_sticker(self, size: Sequence[int]) -> int:
        """The side of the one square that holds all that may change in an image of `size`, for a proof by masks."""
        raise NoProof("masks hide a sticker, and this threat is none")

    def members_reached(self, members: Sequence[keras.Model], changed: int | None = None) -> int:
        """The most members whose input one allowed change can alter, or one of `changed` features could."""
        return len(members)


class EncoderView(ABC):
    """One member, seen from a threat's search space: gradients are taken where its encoder ends."""

    tables: np.ndarray | None = None
    """Where the member starts with per-value tables, such as XOR or rounding: their outputs, of shape
    (tables, 256, *input shape) or broadcastable to it, at the 256 points of `grid`."""
    grid: np.ndarray | None = None
    slopes: np.ndarray | None = None
    """What to multiply each encoded tensor's gradient by to get one for the search space. `None` stands for 1."""

    @abstractmethod
    def trace(self, z: tf.Tensor) -> tuple[tf.Tensor, list[tf.Tensor]]:
        """Inside a graph: the member's scores at the real input that `z` stands for, and the encoded
        tensors, at which to take gradients. Each has as many values as `z`."""

    def encoded(self, z: np.ndarray) -> np.ndarray:
        """What the encoded tensors hold at `z`, of shape (tensors, *z's shape)."""
        return z[None]


@dataclass(frozen=True)
class TrainingSpace:
    """Where a member is trained: the part of it that learns, and that part's allowed inputs."""

    network: keras.Model
    region: Callable[[Inputs, float], Region]
    """From raw inputs and a share of the budget, from 0 to 1."""
    hardened: keras.Model | None = None
    """A part of `network` that meets the attack in its place: the whole is right wherever that part is."""


class ContinuousThreat(Threat):
    """A threat that is searched as a region of floats, from which real inputs are made."""

    @abstractmethod
    def embed(self, x: Inputs) -> np.ndarray:
        """Raw inputs as float32 points of the search space."""

    @abstractmethod
    def region(self, x: Inputs) -> Region: ...

    @abstractmethod
    def realise(self, x: Inputs, z: np.ndarray) -> Inputs:
        """The raw inputs that `z` stands for. For `z` inside `region(x)`, the threat allows them."""

    @abstractmethod
    def view(self, member: keras.Model, spec: Any) -> EncoderView:
        """A view of `member`, whose raw input has the given `TensorSpec`. It holds for any budget."""

    def snap(self, region: Region, z: np.ndarray) -> np.ndarray:
        """Moves `z` where `realise` would, if the view's rounding could leave the region."""
        return z

    def training_space(self, member: keras.Model) -> TrainingSpace:
        """By default the whole member is trained, on the search space itself."""
        return TrainingSpace(member, lambda x, share: self.region(x).shrunk(share))

    def interval_space(self, member: keras.Model) -> TrainingSpace:
        """As `training_space`, with a network that bounds can pass through."""
        return self.training_space(member)

    def sample(self, x: Inputs, rng: np.random.Generator) -> Inputs:
        region = self.region(x)
        return self.realise(x, region.corner(rng.standard_normal(region.centre.shape, np.float32)))


class StagedThreat(Threat):
    """Changes of several kinds, one after another, with no one budget. Only an attack of the role `"staged"`
    searches it. Its `surface` is a `ContinuousThreat` over the raw inputs, which says nothing of what is allowed."""

    @property
    @abstractmethod
    def needs_gradients(self) -> bool:
        """Whether any of its kinds is searched by gradients."""


@dataclass(frozen=True)
class EditGuide:
    """What a threat needs to rank edits by gradient. It should raise, for each row, the members' weighted
    sum of (the largest logit in `up`) minus (the largest logit in `down`)."""

    members: Sequence[keras.Model]
    weights: np.ndarray
    """(members, rows)"""
    up: np.ndarray
    """(rows, classes), boolean"""
    down: np.ndarray


class EditThreat(Threat):
    """A threat that can be searched one edit at a time. It may also be continuous, as a table's is."""

    @property
    @abstractmethod
    def depth(self) -> int:
        """How many edits in a row it takes to spend the budget."""

    @abstractmethod
    def edits(
        self,
        x: Inputs,
        current: Inputs,
        *,
        most: int,
        rng: np.random.Generator,
        guide: EditGuide | None = None,
    ) -> tuple[Inputs, np.ndarray]:
        """Up to `most` inputs per row that are one step from `current` and allowed around `x`, and the row
        that each belongs to. Where the budget is spent, a step replaces an earlier edit. The steps are
        random without a `guide`, and the most promising ones with it."""


class DiscreteThreat(EditThreat):
    """A threat that has edits and no region, so training searches its edits too."""

    @abstractmethod
    def adversary(
        self, member: keras.Model
    ) -> Callable[[Inputs, np.ndarray, float, np.random.Generator], Inputs]:
        """A fast attack for training `member`: from inputs, labels and a share of the budget."""

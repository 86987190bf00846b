"""Fits the trees of a member with scikit-learn's histogram boosting, and hardens them against a threat."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import log_softmax, softmax
from scipy.stats import entropy
from sklearn.ensemble import HistGradientBoostingClassifier
from threadpoolctl import ThreadpoolController

from mtd_tf.core import inputs
from mtd_tf.core.inputs import Inputs
from mtd_tf.data.splits import Split, joined
from mtd_tf.modalities.table.members.tree_layers import node_means
from mtd_tf.modalities.table.members.trees import raw_features
from mtd_tf.modalities.table.threat.relations import differ
from mtd_tf.modalities.table.threat.search import TableThreat
from mtd_tf.modalities.table.threat.space import Space
from mtd_tf.modalities.table.threat.view import cuts_in
from mtd_tf.training.settings import TrainingSettings
from mtd_tf.trees.forest import Forest
from mtd_tf.trees.reading import read_forest


@dataclass(frozen=True)
class _Shape:
    depth: int
    feature_share: float
    """The share of the features that each split chooses among."""
    l2: float
    is_monotone: bool = False
    stops_early: bool = True


_SHALLOW, _DEEP = _Shape(4, 0.3, 3.0), _Shape(8, 0.15, 0.1)
"""Shallow trees suit noisy labels, and deep ones clean labels."""
_ROUNDS, _MOST_TREES, _PATIENCE = 200, 500, 20
_CLEAN_LOSS = 0.3
"""Labels count as clean if the loss is below this share of a constant answer's."""
_THREADS = ThreadpoolController()
_FEWEST_FEATURES, _BINS = 4, 255
_MANY_ROWS = 20_000
_LEFT_OUT = 0.1
_ATTACKS, _MOST_ATTACKED = 2, 10_000
_MOST_VALIDATED = 2000
_NEVER = 30.0
"""How far below the others the logit of a class lies that the training rows lack."""
_FREE_HANDICAP = 1.0
"""In logits. It leaves most of the false alarms to the hardened forest, which catches rows under attack."""


@dataclass(frozen=True, eq=False)
class Boosting:
    """What the forests of one member are fitted from. `space` is that of the member's own schema."""

    space: Space
    classes: int
    train: Split
    validation: Split
    threat: TableThreat | None
    """`None`: the trees are not hardened."""
    settings: TrainingSettings
    rng: np.random.Generator

    @property
    def benign(self) -> int | None:
        """For a detector of two classes, the class that does not attack."""
        return self.threat.exempt if self.threat is not None and self.classes == 2 else None

    def forests(self) -> list[Forest]:
        """One forest, or for a detector a hardened one and then a free one, which can only add alarms."""
        train, held = self._parted()
        free, shape = self._fit(train, held, _SHALLOW), _SHALLOW
        prior_loss = entropy(np.bincount(train.y))
        if self._directions.any() and self._loss(free, held) < _CLEAN_LOSS * prior_loss:
            # With clean labels, the rarest false alarms keep falling long after the loss has stopped.
            train, shape = self.train, replace(_DEEP, stops_early=False)
            free = self._fit(train, held, shape)
        elif self._loss(deep := self._fit(train, held, _DEEP), held) < self._loss(free, held):
            free, shape = deep, _DEEP
        if self.threat is None:
            return [free]
        shape = replace(shape, is_monotone=True)
        hardened = self._fit(train, held, shape) if self._directions.any() else free
        if np.count_nonzero(self._directions) < len(self.threat.movable) or self.threat.constraints.derived:
            hardened = self._on_attacked_rows(hardened, train, held, shape)
        if self.benign is None:
            return [hardened]
        handicap = np.array([0, _FREE_HANDICAP if self.benign else -_FREE_HANDICAP])
        return [hardened, replace(free, base=free.base + handicap)]

    def figures(self, forests: list[Forest]) -> dict[str, float]:
        """The one point of the training curves. A detector is judged by its hardened forest."""
        forest, rows = forests[0], self.validation.sample(_MOST_VALIDATED)
        found = {"epoch": 1.0, "loss": self._loss(forest, self.train.sample(_MOST_VALIDATED))}
        found |= {"validation_loss": self._loss(forest, rows)}
        is_right = self._scores(forest, rows.x).argmax(axis=1) == rows.y
        found["validation_accuracy"] = float(is_right.mean())
        if self.threat is not None:
            holds = self._scores(forest, self._attacked(forest, rows).x).argmax(axis=1) == rows.y
            found["validation_robust_accuracy"] = float((is_right & holds).mean())
        return found

    def _parted(self) -> tuple[Split, Split]:
        """Each member leaves out other rows. They help the validation rows to say when to stop."""
        order, y = self.rng.permutation(len(self.train)), self.train.y
        is_out = np.zeros(len(y), bool)
        for label, count in enumerate(np.bincount(y)):
            is_out[order[y[order] == label][: int(_LEFT_OUT * count)]] = True
        held = joined([Split(part.x, part.y) for part in (self.train.take(is_out), self.validation)])
        return self.train.take(~is_out), held.take(np.isin(held.y, y)).sample(_MANY_ROWS)

    @cached_property
    def _directions(self) -> np.ndarray:
        """For each feature: the way in which the logit must follow it, so that no allowed move lowers an alarm."""
        slots = self.space.schema.slots()
        if self.threat is None or self.benign is None:
            return np.zeros(len(slots), int)
        ways = {
            name: {"up": 1, "down": -1}.get(self.threat.rules[name].direction, 0)
            for name in self.threat.movable
        }
        signs = [ways.get(name, 0) * (role == "position") for name, role, _ in slots]
        return np.array(signs) * (1 - 2 * self.benign)

    def _on_attacked_rows(self, forest: Forest, train: Split, held: Split, shape: _Shape) -> Forest:
        """Attacks the forest and fits a new one on all the rows so far, some times over."""
        assert self.threat is not None
        exempt, share = self.threat.exempt, 1 - self.settings.clean_weight
        parts: tuple[list[Split], ...] = [], []
        for _ in range(_ATTACKS):
            rows, weights = [], []
            for clean, attacked in zip((train, held), parts, strict=True):
                moves = np.flatnonzero(clean.y != exempt)
                chosen = self.rng.permutation(moves)[:_MOST_ATTACKED]
                attacked += [self._attacked(forest, clean.take(chosen))] if len(chosen) else []
                rows.append(joined([Split(clean.x, clean.y), *attacked]))
                added = len(rows[-1]) - len(clean)
                kept = np.where(clean.y != exempt, 1 - share, 1)
                weights.append(np.append(kept, np.full(added, share * len(moves) / max(added, 1))))
            forest = self._fit(rows[0], rows[1], shape, *weights)
        return forest

    def _attacked(self, forest: Forest, rows: Split) -> Split:
        """One step: each row goes to the corner that is best by the splits on its paths which it can cross."""
        assert self.threat is not None
        threat, means = self.threat, node_means(forest)
        places, cuts = cuts_in(threat.space, self.space.schema, forest)

        def moved(x: Inputs, y: np.ndarray) -> Inputs:
            region, matrix = threat.region(x), raw_features(self.space, x)
            leaves, own = forest.leaves(matrix), np.arange(len(y))[:, None]
            truth = np.eye(self.classes)[y]
            pull = softmax(forest.base + forest.value[leaves].sum(axis=1) - 1e9 * truth, axis=1) - truth
            gains, nodes = np.zeros((2, *region.centre.shape)), np.tile(forest.roots, (len(y), 1))
            for _ in range(forest.depth):
                is_left = forest.goes_left(nodes, matrix[own, forest.feature[nodes]])
                at, cut, left, right = places[nodes], cuts[nodes], forest.left[nodes], forest.right[nodes]
                crosses = np.where(is_left, region.high[own, at] > cut, region.low[own, at] <= cut)
                row, tree = np.nonzero(crosses & (left != right))
                change = means[np.where(is_left, right, left)[row, tree]] - means[leaves[row, tree]]
                np.add.at(
                    gains, (is_left[row, tree] * 1, row, at[row, tree]), (change * pull[row]).sum(axis=1)
                )
                nodes = np.where(is_left, left, right)
            (down, up), edges = gains.clip(0), np.array([region.low, region.high]) - region.centre
            room = np.where(up > down, edges[1].clip(1e-6), edges[0].clip(None, -1e-6))
            direction = np.maximum(up, down) / room * (y != threat.exempt)[:, None]
            return threat.realise(x, region.corner(direction.astype(np.float32)))

        parts = map(rows.take, inputs.batches(len(rows), _MOST_VALIDATED))
        return Split(inputs.join([moved(part.x, part.y) for part in parts]), rows.y)

    def _fit(self, train: Split, held: Split, shape: _Shape, *weights: np.ndarray) -> Forest:
        """`weights` are those of the two sets of rows."""
        labels, directions = np.unique(train.y), self._directions * shape.is_monotone
        low, high, medians, has_gaps = self._ranges.T
        # A gap counts as the median where training had none, and where the score must be monotone.
        fill = np.where((has_gaps > 0) & (directions == 0), np.nan, medians)
        x, x_held = (raw_features(self.space, rows.x).clip(low, high) for rows in (train, held))
        x, x_held = (np.where(np.isnan(matrix), fill, matrix) for matrix in (x, x_held))
        # A feature that is nearly constant cannot fill a leaf, and its histograms would cost the most.
        used = np.flatnonzero(differ(x, np.sort(x, axis=0)[len(x) // 2]).sum(axis=0) >= self._fewest_in_leaf)
        if len(labels) == 1 or not len(used):
            return self._constant(train.y)
        if balance := self.settings.balance:
            by_class = np.bincount(train.y).clip(1) ** -balance
            by_class /= by_class[train.y].mean()
            weights = tuple(by_class[r.y] * w for r, w in zip((train, held), weights or (1, 1), strict=True))
        weight, held_weight = weights or (None, None)
        x = np.column_stack([*map(_coarse, x.T)]) if weights else x
        model = self._booster(shape, len(labels), len(used))
        model.set_params(monotonic_cst=directions[used] if directions.any() else None)
        stop_on = {"X_val": x_held[:, used], "y_val": held.y, "sample_weight_val": held_weight}
        # Members already train side by side, and OpenMP's threads do not survive a fork.
        with _THREADS.limit(limits=1, user_api="openmp"):
            model.fit(x[:, used], train.y, weight, **stop_on if shape.stops_early else {})
        forest = read_forest(model)
        assert forest is not None
        feature, spread = np.append(used, -1)[forest.feature], np.eye(self.classes)[labels]
        return replace(
            forest,
            feature=feature,
            gap_left=np.where(np.isnan(fill[feature]), forest.gap_left, fill[feature] <= forest.threshold),
            value=forest.value @ spread,
            base=forest.base @ spread - _NEVER * (1 - spread.sum(axis=0)),
        )

    @cached_property
    def _ranges(self) -> np.ndarray:
        """For each feature: its lowest, highest and median value, and whether it has gaps. A flag for a gap is held
        at 0, since each split says where gaps go."""
        scales, slots = self.space.schema.numbers.values(), self.space.schema.slots()
        numbers = [(*scale.values[[0, -1]], scale.median, scale.has_blanks) for scale in scales]
        return np.array([*numbers, *((0, role == "is", 0, 0) for _, role, _ in slots[len(numbers) :])], float)

    @property
    def _fewest_in_leaf(self) -> int:
        return int(np.clip(len(self.train) // 40, 1, 10))

    def _booster(self, shape: _Shape, classes: int, features: int) -> HistGradientBoostingClassifier:
        """Each round grows a tree for every class, so many classes get fewer and larger steps."""
        most = _ROUNDS if classes == 2 else max(_PATIENCE, _MOST_TREES // classes)
        rounds, scale = max(10, round(most * self.settings.effort)), 1 + (len(self.train) > _MANY_ROWS)
        return HistGradientBoostingClassifier(
            learning_rate=min(0.3, 20 * scale / rounds),
            max_iter=rounds,
            max_depth=shape.depth,
            max_leaf_nodes=32 * scale,
            max_features=min(1.0, max(shape.feature_share * scale, _FEWEST_FEATURES / features)),
            min_samples_leaf=self._fewest_in_leaf,
            l2_regularization=max(shape.l2, float(classes > 2)),
            early_stopping=shape.stops_early,
            n_iter_no_change=max(_PATIENCE, rounds // 10),
            random_state=int(self.rng.integers(2**31)),
        )

    def _constant(self, y: np.ndarray) -> Forest:
        """For a partition that holds one class, or a share of the columns that never varies."""
        zero, value = np.zeros(1, int), np.zeros((1, self.classes))
        base = np.log(np.bincount(y, minlength=self.classes) + np.exp(-_NEVER))
        base -= base[0]
        return Forest(zero, zero - 1, zero * 1.0, zero, zero, zero > 0, value, base)

    def _scores(self, forest: Forest, x: Inputs) -> np.ndarray:
        return forest.scores(raw_features(self.space, x))

    def _loss(self, forest: Forest, rows: Split) -> float:
        return float(-log_softmax(self._scores(forest, rows.x), axis=1)[np.arange(len(rows)), rows.y].mean())


def _coarse(column: np.ndarray) -> np.ndarray:
    """Each number as the nearest of a few quantiles. scikit-learn then skips its weighted quantiles, which take far
    longer than the boosting, and splits midway between these, where the numbers themselves part alike."""
    known = column[~np.isnan(column)]
    if len(np.unique(known)) <= _BINS:
        return column
    grid = np.unique(np.quantile(known, np.linspace(0, 1, _BINS), method="nearest"))
    return np.where(np.isnan(column), np.nan, grid[np.searchsorted((grid[1:] + grid[:-1]) / 2, column)])

"""Linear bounds on the hidden units of one input as well as on its logits, with planes that are tuned for each rival.

After Zhang et al., "Efficient Neural Network Robustness Certification with General Activation Functions" (CROWN),
and Xu et al., "Fast and Complete" (alpha-CROWN). Unlike theirs, the tuning leaves the hidden units' boxes as they
are, and needs no gradient: each step moves the planes toward those that fit best where the bound is lowest.
"""

import math
from collections.abc import Iterator
from itertools import zip_longest
from operator import matmul

import numpy as np
from scipy import sparse

from mtd_tf.core import inputs
from mtd_tf.proofs.intervals import ROUNDING
from mtd_tf.proofs.matrices import MatrixNetwork
from mtd_tf.proofs.relaxations import Affine, Box, Matrix, Node, Nonlinear, Planes, gathering, magnitudes
from mtd_tf.threats.base import ENCODING_ERROR, Cover

_SLOPES_AT_ONCE = 2**21
_MOST_SPARSE_SHARE = 0.1
_DENSE_SPEEDUP, _SPARSE_SLOWDOWN = 10, 10
"""Of a product of two dense matrices, and of two sparse ones, over a product of one of each."""
_FIRST_STEP, _LAST_STEP = 0.6, 0.05


class Crown:
    """Bounds on `network` over the `cover` of one input.

    Args:
        most_work: In multiplications. Once that many are spent, the remaining hidden units keep their intervals.
    """

    @np.errstate(all="ignore")
    def __init__(self, network: MatrixNetwork, cover: Cover, most_work: float = np.inf) -> None:
        self._nodes, self._cover, self._most_work, self.work = network.nodes, cover, most_work, 0.0
        start, edges = self._nodes[0], Box(*(edge.ravel().astype(float) for edge in (cover.low, cover.high)))
        self._edges, self._input_error = edges, 4 * ROUNDING * edges.size
        self.boxes = network.unread_boxes(cover)
        self._planes = {
            node: Planes(box.centre, box.radius + ROUNDING * box.size) for node, box in self.boxes.items()
        }
        self.boxes[start] = Box(edges.low - self._input_error, edges.high + self._input_error)
        # How often values were mixed on the way to a node, and how many of any tensor one of its own can depend on.
        self._depth = dict.fromkeys(self.boxes, 0) | {start: int(cover.length is not None)}
        self._reach = dict.fromkeys(self.boxes, 1)
        for node in self._nodes:
            if node.operands:
                self._relax(node)

    def _relax(self, node: Node) -> None:
        if isinstance(node, Nonlinear):
            for operand, places in zip(node.operands, node.loose(self._operand_boxes(node)), strict=True):
                if self._depth[operand] > 1:  # Up to there, intervals are exact.
                    self._narrow(operand, places)
            boxes = self._operand_boxes(node)
            self.boxes[node], self._planes[node] = node.relax(boxes, [box.centre for box in boxes])
        elif isinstance(node, Affine):
            self.boxes[node], self._planes[node] = node.relax(self._operand_boxes(node))
        fan_in = math.ceil(sum(slope.size for slope in self._planes[node].slopes) / node.width)
        self._depth[node] = max(map(self._depth.__getitem__, node.operands)) + (
            fan_in > 1 and isinstance(node, Affine)
        )
        self._reach[node] = max(fan_in, 1) * max(map(self._reach.__getitem__, node.operands))

    def _operand_boxes(self, node: Node) -> list[Box]:
        return [self.boxes[operand] for operand in node.operands]

    def _batches(self, node: Node, count: int) -> Iterator[slice]:
        widest = max(one.width for one in self._nodes)
        per_bound = self._reach[node] if self._reach[node] < _MOST_SPARSE_SHARE * widest else widest
        return inputs.batches(count, max(1, _SLOPES_AT_ONCE // (2 * per_bound)))

    def _narrow(self, node: Node, places: np.ndarray) -> None:
        low, high = (edge.copy() for edge in self.boxes[node])
        for batch in self._batches(node, len(places)):
            if self.work > self._most_work:
                break
            chosen = places[batch]
            both = np.tile(chosen, 2)[:, None], np.repeat([1.0, -1.0], len(chosen))[:, None]
            offsets, slopes, _ = self._pass_back(node, gathering(*both, node.width), self._planes)
            least, negated_most = (offsets + self._least(slopes)).reshape(2, -1)
            low[chosen], high[chosen] = np.fmax(low[chosen], least), np.fmin(high[chosen], -negated_most)
        self.boxes[node] = Box(low, high)

    def _pass_back(
        self, node: Node, weights: Matrix, planes: dict[Node, Planes]
    ) -> tuple[np.ndarray, Matrix, dict[Node, Matrix]]:
        """Gives `offsets` and `slopes` with `weights @ node >= offsets + slopes @ input`. For a single row of
        weights, also gives the slopes on each node."""
        pending, offsets, seen = {node: weights}, np.zeros(weights.shape[0]), {}
        for current in reversed(self._nodes[1:]):
            if (slopes := pending.pop(current, None)) is None:
                continue
            if sparse.issparse(slopes) and slopes.nnz > _MOST_SPARSE_SHARE * math.prod(slopes.shape):
                slopes = slopes.toarray(order="F")
            if len(offsets) == 1:
                seen[current] = slopes
            own, sizes = planes[current], magnitudes(slopes)
            offsets += slopes @ own.offset - sizes @ own.gap
            for operand, slope, spread in zip_longest(current.operands, own.slopes, own.spreads):
                passed = self._product(slopes, slope)
                if spread is not None and spread.nnz:
                    passed = passed - self._product(sizes, spread)
                pending[operand] = passed + pending[operand] if operand in pending else passed
        slopes = pending.get(self._nodes[0], sparse.csr_array((len(offsets), self._nodes[0].width)))
        return offsets - magnitudes(slopes) @ self._input_error, slopes, seen

    def _product(self, slopes: Matrix, matrix: Matrix) -> Matrix:
        work = slopes.size * (matrix.size / matrix.shape[0] + 4)
        if sparse.issparse(slopes) == sparse.issparse(matrix):
            work *= _SPARSE_SLOWDOWN if sparse.issparse(slopes) else 1 / _DENSE_SPEEDUP
        self.work += work
        return slopes @ matrix

    def _least(self, slopes: Matrix) -> np.ndarray:
        """A quick lower bound on `slopes @ input`, from the box or from the L2 ball."""
        edges, sizes = self._edges, magnitudes(slopes)
        least = slopes @ edges.centre - sizes @ edges.radius
        if self._cover.length is None:
            return least
        length = np.broadcast_to(self._cover.length, edges.low.shape)
        counts = np.isfinite(length)
        centre = np.where(counts, self._cover.centre.ravel(), edges.centre)
        reach = np.sqrt((sizes * sizes) @ np.where(counts, length, 0.0) ** 2) * (1 + 1e-5)
        return np.fmax(
            least, slopes @ centre - sizes @ np.where(counts, ENCODING_ERROR, edges.radius) - reach
        )

    def _least_exactly(self, slopes: Matrix) -> np.ndarray:
        slopes = slopes.toarray() if sparse.issparse(slopes) else slopes
        return self._cover.take(np.zeros(len(slopes), int)).least(slopes, np.zeros_like(slopes))

    def margin(self, weights: np.ndarray, needed: np.ndarray, steps: int) -> float:
        """Above 0 only if every row of `weights @ logits` stays above `needed`. Otherwise, by how much one misses."""
        margins = self.bounds(weights) - needed
        # The most doubtful goes first, so an input that cannot be proved costs one tuning.
        while margins[rival := margins.argmin()] <= 0:
            margins[rival] = self.tuned_bound(weights[rival], steps, needed[rival]) - needed[rival]
            if not margins[rival] > 0:
                return float(margins[rival])
        return float(margins.min())

    @np.errstate(all="ignore")
    def bounds(self, weights: np.ndarray) -> np.ndarray:
        """A lower bound on `weights @ logits`, for each row of weights."""
        found = []
        for batch in self._batches(self._nodes[-1], len(weights)):
            offsets, slopes, _ = self._pass_back(self._nodes[-1], weights[batch], self._planes)
            found.append(offsets + self._least_exactly(slopes))
        return np.fmax(np.concatenate(found), -np.inf)

    @np.errstate(all="ignore")
    def tuned_bound(self, weights: np.ndarray, steps: int, enough: float = np.inf) -> float:
        """A lower bound on `weights @ logits`. The tuning stops above `enough`, or once that is out of reach."""
        planes, best = dict(self._planes), [-np.inf]
        for step, share in enumerate([*np.geomspace(_FIRST_STEP, _LAST_STEP, steps), 0]):
            offset, slope, seen = self._pass_back(self._nodes[-1], weights[None], planes)
            best.append(np.fmax(best[-1], (offset + self._least_exactly(slope))[0]))
            # The steps shrink, so the rest seldom gain as much again as the first few did.
            is_slow = step >= 3 and enough < np.inf and enough - best[-1] > best[-1] - best[1]
            if best[-1] > enough or is_slow or not share:
                break
            points = self._lowest_point(slope, seen, planes)
            for node in seen:
                if isinstance(node, Nonlinear) and planes[node].spreads:
                    near = [np.clip(points[operand], *self.boxes[operand]) for operand in node.operands]
                    closer = node.relax(self._operand_boxes(node), near)[1]
                    planes[node] = planes[node].toward(closer, share)
        return float(best[-1])

    def _lowest_point(
        self, slope: Matrix, seen: dict[Node, Matrix], planes: dict[Node, Planes]
    ) -> dict[Node, np.ndarray]:
        """About where the bound is reached: the worst input, carried along the planes that the bound used."""
        slope = np.ravel(slope.toarray() if sparse.issparse(slope) else slope)
        point = self._edges.centre - np.sign(slope) * self._edges.radius
        if self._cover.length is not None:
            length = np.nan_to_num(self._cover.length, posinf=0)
            step = np.nan_to_num(length**2 * slope / np.linalg.norm(length * slope))
            point = np.where(length > 0, np.clip(self._cover.centre.ravel() - step, *self._edges), point)
        points = {self._nodes[0]: point}
        for node in reversed(seen):
            own, operands = planes[node], [points[operand] for operand in node.operands]
            middle = own.offset + sum(map(matmul, own.slopes, operands))
            gap = own.gap + sum(map(matmul, own.spreads, operands))
            points[node] = middle - np.sign(seen[node][0]) * gap
        return points

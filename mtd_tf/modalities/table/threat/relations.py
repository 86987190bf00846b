"""Relations between columns, such as `a + 3 * b <= c`. They are parsed and interpreted, never run as code."""

import ast
import re
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from mtd_tf.core.errors import InputError, suggest
from mtd_tf.data.sheets import find_column
from mtd_tf.modalities.table.schema import Schema

_ARITHMETIC = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.Pow: np.power,
}
_SIGNS = {ast.Lt: (-1,), ast.LtE: (-1, 0), ast.Eq: (0,), ast.NotEq: (-1, 1), ast.GtE: (0, 1), ast.Gt: (1,)}
_QUOTED = re.compile(r"""`[^`]*`|"[^"]*"|'[^']*'""")
_FORMS = (
    "Write it like `a + 3 * b <= c`, `a > 0 implies b > 0`, `c == a / b ** 2` or `kind == 'cash' implies a < 100`, "
    "with backticks around a name that holds spaces or signs, or is a word such as `class`."
)
_FLOAT32_ERROR = 4e-7

Term = int | float | tuple[np.ufunc, "Term", "Term"]
"""A column's place, a number, or an operation on two terms."""


def differ(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """For each cell, whether it changed. A missing number equals another."""
    return (old != new) & ((old == old) | (new == new))


def value_of(term: Term, cells: np.ndarray) -> Any:
    """For cells of shape (rows, columns), in which a category is its place in the schema."""
    if not isinstance(term, tuple):
        return cells[:, term] if isinstance(term, int) else term
    with np.errstate(all="ignore"):
        return term[0](value_of(term[1], cells), value_of(term[2], cells))


def columns_of(term: Term) -> set[int]:
    if isinstance(term, tuple):
        return columns_of(term[1]) | columns_of(term[2])
    return {term} if isinstance(term, int) else set()


def _with_error(term: Term, cells: np.ndarray) -> tuple[Any, Any]:
    """The term's value, and how far storing the cells as float32 may have moved it. Whole numbers are exact."""
    if not isinstance(term, tuple):
        value = value_of(term, cells)
        return value, _FLOAT32_ERROR * np.abs(value) * ((value != np.rint(value)) | (np.abs(value) > 2**24))
    operation = term[0]
    (left, first), (right, second) = _with_error(term[1], cells), _with_error(term[2], cells)
    value = operation(left, right)
    if operation in (np.add, np.subtract):
        return value, first + second
    if operation is np.power:
        of_base = np.abs(np.power(np.abs(left) + first, right) - np.abs(value))
        return value, of_base + np.nan_to_num(np.abs(value * np.log(np.abs(left))) * second)
    product = first * np.abs(right) + second * np.abs(left)
    return value, product if operation is np.multiply else np.divide(product, np.square(right))


@dataclass(frozen=True)
class Comparison:
    left: Term
    right: Term
    signs: tuple[int, ...]
    """The signs of `left - right` at which it is true."""
    decimals: int | None = None
    """For an equation whose result the data holds rounded."""

    @cached_property
    def difference(self) -> Term:
        return np.subtract, self.left, self.right

    def is_true(self, cells: np.ndarray, *, lenient: bool = False) -> np.ndarray:
        """An equation, and any comparison if `lenient`, allows for the rounding of the cells."""
        gap = value_of(self.difference, cells)
        is_defined = np.isfinite(gap)
        with np.errstate(all="ignore"):
            if self.signs == (0,) or (lenient and 0 in self.signs):
                rounding = 0 if self.decimals is None else 0.5 * 10.0**-self.decimals
                gap = np.where(np.abs(gap) <= _with_error(self.difference, cells)[1] + rounding, 0, gap)
            return is_defined & np.isin(np.sign(gap), self.signs)


@dataclass(frozen=True)
class Relation:
    """`conclusion` holds wherever all `premises` do."""

    text: str
    premises: tuple[Comparison, ...]
    conclusion: Comparison
    may_divide_by_zero: bool = False
    """Whether real rows do, in the conclusion. An attacker's may then too."""

    @cached_property
    def columns(self) -> list[int]:
        parts = (*self.premises, self.conclusion)
        return sorted(set().union(*(columns_of(part.difference) for part in parts)))

    def _applies(self, cells: np.ndarray) -> np.ndarray:
        """It says nothing about a row that lacks one of its numbers."""
        applies = np.isfinite(cells[:, self.columns]).all(axis=1)
        for premise in self.premises:
            applies &= premise.is_true(cells)
        return applies

    def is_undefined(self, cells: np.ndarray) -> np.ndarray:
        return ~np.isfinite(value_of(self.conclusion.difference, cells))

    def holds(self, cells: np.ndarray, *, lenient: bool = False) -> np.ndarray:
        holds = ~self._applies(cells) | self.conclusion.is_true(cells, lenient=lenient)
        return holds | self.is_undefined(cells) if self.may_divide_by_zero else holds

    def is_broken_by(self, data: np.ndarray) -> np.ndarray:
        """For real rows, in which a division by zero may have been filled in somehow."""
        return ~self.holds(data, lenient=True) & ~self.is_undefined(data)

    def fitted_to(self, data: np.ndarray) -> "Relation":
        """Where an equation fails only because `data` holds its result rounded, it rounds likewise."""
        result = self.conclusion.left
        fitted = replace(self, may_divide_by_zero=bool((self._applies(data) & self.is_undefined(data)).any()))
        if self.conclusion.signs == (0,) and isinstance(result, int) and self.is_broken_by(data).any():
            column = data[np.isfinite(data[:, result]), result]
            for decimals in range(8):
                if (column.round(decimals).astype(np.float32) == column).all():
                    return replace(fitted, conclusion=replace(self.conclusion, decimals=decimals))
        return fitted


def parse(text: str, schema: Schema) -> list[Relation]:
    """One relation for each comparison that `text` concludes."""
    parser = _Parser(text, schema)
    bare = " ".join(_QUOTED.sub(parser.set_aside, text).split())
    bare = bare.replace("^", "**")  # Python's own `^` would bind more loosely than a sum.
    if "#" in bare:  # Python would take the rest for a comment.
        raise parser.fault("it has a `#` outside backticks")
    *conditions, outcome = re.split(r"\bimplies\b", bare)
    if len(conditions) > 1:
        raise parser.fault("it has more than one `implies`")
    try:
        *premises, conclusions = (
            parser.comparisons(ast.parse(part.strip(), mode="eval").body) for part in (*conditions, outcome)
        )
    except (SyntaxError, ValueError, RecursionError, MemoryError, OverflowError) as error:
        raise error if isinstance(error, InputError) else parser.fault("it cannot be read") from None
    return [Relation(text, tuple(premises[0] if premises else ()), one) for one in conclusions]


class _Parser:
    """From Python's syntax tree, of which it accepts only arithmetic and comparisons."""

    def __init__(self, text: str, schema: Schema) -> None:
        self.text, self.schema = text, schema
        self.quoted: dict[str, str] = {}

    def set_aside(self, match: re.Match[str]) -> str:
        name = f"_quoted_{len(self.quoted)}"
        self.quoted[name] = match[0]
        return f" {name} "

    def fault(self, problem: str) -> InputError:
        return InputError(f"threat.relations: cannot use {self.text[:200]!r}: {problem}. {_FORMS}")

    def comparisons(self, node: ast.expr) -> list[Comparison]:
        if isinstance(node, ast.BoolOp) and isinstance(node.op, ast.And):
            return [found for part in node.values for found in self.comparisons(part)]
        if isinstance(node, ast.BoolOp):
            raise self.fault("there is no `or`; `a > 0 or b > 0` is `a <= 0 implies b > 0`")
        if not isinstance(node, ast.Compare) or any(type(sign) not in _SIGNS for sign in node.ops):
            raise self.fault("it must compare with <, <=, ==, !=, >= or >")
        pairs = zip(pairwise([node.left, *node.comparators]), node.ops, strict=True)
        return [self._comparison(left, right, _SIGNS[type(sign)]) for (left, right), sign in pairs]

    def _comparison(self, left: ast.expr, right: ast.expr, signs: tuple[int, ...]) -> Comparison:
        if self._category(left) is not None:
            left, right = right, left
        if (category := self._category(right)) is not None:
            name = self._column(left) if isinstance(left, ast.Name) else None
            if name not in self.schema.categories or signs not in ((0,), (-1, 1)):
                raise self.fault("text in quotes must be compared with a column of categories, by == or !=")
            known = self.schema.categories[name]
            keys = [*map(self.schema.key, known)]
            if self.schema.key(category) not in keys:
                hint = suggest(category, known)
                raise InputError(f"threat.relations: {name!r} has no category {category!r}. {hint}")
            code = float(keys.index(self.schema.key(category)))
            return Comparison(self.schema.names.index(name), code, signs)
        first, second = self._term(left), self._term(right)
        if not columns_of(first) | columns_of(second):
            raise self.fault("it names no column")
        is_reversed = signs == (0,) and not isinstance(first, int)
        return Comparison(second, first, signs) if is_reversed else Comparison(first, second, signs)

    def _category(self, node: ast.expr) -> str | None:
        quoted = self.quoted.get(node.id, "`") if isinstance(node, ast.Name) else "`"
        return None if quoted[0] == "`" else quoted[1:-1]

    def _column(self, node: ast.Name) -> str:
        name = self.quoted[node.id][1:-1] if node.id in self.quoted else node.id
        known = pd.DataFrame(columns=self.schema.names)
        return find_column(known, name, "threat.relations: the model's input")

    def _term(self, node: ast.expr) -> Term:
        if isinstance(node, ast.BinOp) and type(node.op) in _ARITHMETIC:
            return _ARITHMETIC[type(node.op)], self._term(node.left), self._term(node.right)
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
            return np.subtract, 0.0, self._term(node.operand)
        if isinstance(node, ast.Constant) and isinstance(node.value, int | float):
            # Rounded as the cells are, so that a cell of 0.1 equals 0.1.
            return float(np.float32(np.clip(float(node.value), -1e38, 1e38)))
        if not isinstance(node, ast.Name) or self._category(node) is not None:
            raise self.fault("only columns, numbers, brackets, +, -, *, / and ** may be compared")
        if (name := self._column(node)) in self.schema.categories:
            raise self.fault(f"{name!r} holds categories, so it can only be compared with text in quotes")
        return self.schema.names.index(name)

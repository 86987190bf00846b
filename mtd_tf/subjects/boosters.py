"""XGBoost's and LightGBM's own model files and `Booster`s, as classifiers with scikit-learn's methods."""

import json
import re
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from mtd_tf.core.errors import InputError
from mtd_tf.modalities.table.schema import category_key
from mtd_tf.subjects import trees
from mtd_tf.subjects.estimator import Estimator, columns_for
from mtd_tf.subjects.function import spelled
from mtd_tf.subjects.settings import EndpointLimits

HOW_TO_SAVE = (
    "Save XGBoost's with model.save_model('model.json'), and LightGBM's with booster.save_model('model.txt'), "
    "where the booster of an LGBMClassifier is model.booster_."
)
_SUFFIXES = (".json", ".ubj", ".txt", ".model", ".bst", ".xgb", ".lgb", ".bin")
_STARTS = {
    "xgboost": re.compile(rb'(\xef\xbb\xbf)?\s*\{(\s*"|[LlIiU].{1,8})learner', re.DOTALL),
    "lightgbm": re.compile(rb"(\xef\xbb\xbf)?\s*tree\r?\nversion="),
}
_UBJSON_END = re.compile(rb"\x07version\[.{6,60}\}\Z", re.DOTALL)
_LIGHTGBM_END = re.compile(r"\nend of parameters\s*(pandas_categorical:(null|\[.*\])\s*)?\Z")
_XGBOOST_OBJECTIVES = ("binary:logistic", "reg:logistic", "binary:hinge", "multi:softprob", "multi:softmax")
_LIGHTGBM_OBJECTIVES = ("binary", "cross_entropy", "multiclass", "multiclassova")


class Booster(Estimator):
    """Boosted trees without their scikit-learn wrapper. Their classes are the numbers that they were trained on."""

    name = "booster"
    knows_columns = True

    @classmethod
    def open(cls, given: Any, limits: EndpointLimits) -> Self | None:
        if isinstance(given, str | Path):
            library, name = library_of_file(Path(given)), str(given)
            if library is None and Path(given).suffix.lower() in _SUFFIXES and Path(given).is_file():
                raise InputError(
                    f"{name} holds no model of XGBoost or LightGBM. A dump, as from dump_model, cannot be loaded. "
                    + HOW_TO_SAVE
                )
        else:
            kinds = (kind for kind in type(given).__mro__ if kind.__name__ == "Booster")
            library, name = next((kind.__module__.partition(".")[0] for kind in kinds), None), "The booster"
        if library not in _STARTS:
            return None
        try:
            module = import_module(library)
        except ImportError:
            raise InputError(f"{name} needs {library} to be read. Run: pip install {library}") from None
        read = _xgboost_classifier if library == "xgboost" else _lightgbm_classifier
        subject = cls(read(module, given, name))
        subject.name = "XGBoost" if library == "xgboost" else "LightGBM"
        return subject

    def column_types(self, header: Sequence[str]) -> dict[str, str]:
        names = columns_for(self._estimator, pd.DataFrame(columns=header)) or header
        if len(names) != self._estimator.n_features_in_:
            raise InputError(
                f"{self.name} takes {self._estimator.n_features_in_} columns and has no names for them, and the data "
                f"has {len(names)}. Give just those, in the order of its training, or leave one out with "
                "--set table.columns.NAME=ignore."
            )
        places = trees.category_places(self._estimator)
        listed = getattr(getattr(self._estimator, "booster_", None), "pandas_categorical", None)
        if listed and len(listed) != len(places):
            raise InputError(
                "LightGBM's file does not say which columns its lists of categories belong to, as happens with "
                "ordered ones. In Python, give mtd_tf.audit the model and a DataFrame with the dtypes of its training."
            )
        return {name: "category" if place in places else "number" for place, name in enumerate(names)}

    def from_sheet(self, x: Any) -> Any:
        frame, listed = pd.DataFrame(x), trees.categories_of(self._estimator)
        for place in trees.category_places(self._estimator):
            name, known = frame.columns[place], listed.get(place, ([], False))[0]
            if any(isinstance(value, str | bool) for value in known):  # A file's cells are trimmed.
                spellings = {category_key(spelled(value), "exact"): value for value in known}
                spellings = {"": np.nan} | spellings | {value: value for value in known if value != ""}
                frame[name] = pd.Series([spellings.get(cell, cell) for cell in frame[name]], dtype=object)
                continue
            codes = pd.to_numeric(frame[name], errors="coerce")
            if len(words := frame[name][codes.isna() & (frame[name] != "")]):
                raise InputError(
                    f"{self.name} knows the categories of {name!r} as numbers, and the data has "
                    f"{words.iloc[0][:60]!r}. Give the codes that it was trained on."
                )
            frame[name] = codes
        return frame


def library_of_file(path: Path) -> str | None:
    """`"xgboost"` or `"lightgbm"`, if the file starts as that library's models do."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        start = file.read(256)
    return next((library for library, pattern in _STARTS.items() if pattern.match(start)), None)


def _damaged(name: str, cause: object = "") -> InputError:
    detail = str(cause).partition("\n")[0][:200]
    return InputError(f"{name} is cut short or damaged. Save or copy the model again. {detail}".strip())


def _check_objective(name: str, objective: str, known: tuple[str, ...]) -> None:
    if objective in known:
        return
    if objective in ("binary:logitraw", "custom"):
        raise InputError(
            f"{name} gives raw scores (its objective is {objective}), so it is unclear where its classes divide. "
            "In Python, give mtd_tf.audit a function from rows to labels."
        )
    kind = "a ranking model" if "rank" in objective else "a regressor"
    raise InputError(f"{name} is {kind} (its objective is {objective}), and only classifiers can be audited.")


def _xgboost_classifier(xgboost: Any, given: Any, name: str) -> Any:
    content = _whole_xgboost_file(Path(given)) if isinstance(given, str | Path) else given.save_raw("ubj")
    try:
        booster = xgboost.Booster(model_file=bytearray(content))
    except xgboost.core.XGBoostError as error:
        raise _damaged(name, error) from None
    learner = json.loads(booster.save_config())["learner"]
    _check_objective(name, learner["objective"]["name"], _XGBOOST_OBJECTIVES)
    if int(learner["learner_model_param"]["num_target"]) > 1:
        raise InputError(f"{name} has several outputs. Give a function that picks one.")
    booster.set_attr(scikit_learn=None)  # Or an XGBRegressor of probabilities would be refused.
    model = xgboost.XGBClassifier()
    model.load_model(booster.save_raw("ubj"))
    return model


def _whole_xgboost_file(path: Path) -> bytes:
    """XGBoost's parser may read past the end of a file that is cut short, so none reaches it."""
    content = path.read_bytes()
    if re.match(rb"\{[LlIiU]", content):
        if not _UBJSON_END.search(content[-100:]):
            raise _damaged(str(path))
        return content
    try:
        text = content.decode("utf-8-sig").strip()
        is_model = "version" in (values := json.loads(text)) and "feature_names" in values["learner"]
    except (ValueError, TypeError, RecursionError) as error:
        raise _damaged(str(path), error) from None
    if not is_model:
        raise InputError(f"{path} holds settings, and no model. {HOW_TO_SAVE}")
    return b"{" + text[1:].lstrip().encode()


def _lightgbm_classifier(lightgbm: Any, given: Any, name: str) -> "LGBMClassifier":
    # Both a saved file and this text end at the best iteration.
    text = _whole_lightgbm_file(Path(given)) if isinstance(given, str | Path) else given.model_to_string()
    objective = re.search(r"^objective=(\S+)", text, re.MULTILINE)
    _check_objective(name, objective[1] if objective else "custom", _LIGHTGBM_OBJECTIVES)
    try:
        return LGBMClassifier(lightgbm.Booster(model_str=text))
    except (lightgbm.basic.LightGBMError, ValueError) as error:
        raise _damaged(name, error) from None


def _whole_lightgbm_file(path: Path) -> str:
    """LightGBM seeks its trees by `tree_sizes`, and ends the process if they are wrong, as with Windows's line ends.
    Without them it reads the trees in turn."""
    text = path.read_text("utf-8-sig", errors="replace").strip() + "\n"
    sizes = re.search(r"^tree_sizes=(.*)\n", text, re.MULTILINE)
    if not sizes or len(sizes[1].split()) != text.count("\nTree=") or not _LIGHTGBM_END.search(text):
        raise _damaged(str(path))
    return text.replace(sizes[0], "")


class LGBMClassifier:
    """Stands for LightGBM's class of this name, which cannot be made from a `Booster`."""

    def __init__(self, booster: Any) -> None:
        self.booster_, self.n_features_in_ = booster, booster.num_feature()
        self.classes_ = np.arange(max(2, booster.num_model_per_iteration()))
        if booster.feature_name() != [f"Column_{place}" for place in range(self.n_features_in_)]:
            self.feature_names_in_ = booster.feature_name()

    def predict_proba(self, x: Any) -> np.ndarray:
        if isinstance(x, pd.DataFrame) and not self.booster_.pandas_categorical:
            x = x.to_numpy(float, na_value=np.nan)  # It was given its categories as codes.
        chances = self.booster_.predict(x)
        return np.column_stack([1 - chances, chances]) if chances.ndim == 1 else chances

    def predict(self, x: Any) -> np.ndarray:
        return self.predict_proba(x).argmax(axis=1)

"""Each paper's data sets and attacks. This module imports no TensorFlow."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from mtd_tf.core.errors import InputError, suggest


@dataclass(frozen=True)
class Scope:
    presets: dict[str, str]
    """By data set."""
    attacks: tuple[str, ...]


PAPERS = {
    "hybridmtd": Scope(
        # The tweets come last, since they alone must be fetched by hand.
        {name: f"paper-hybrid-{name}" for name in ("mnist", "kdd99", "mitdb", "twitter")},
        ("clean", "fgsm", "bim", "jsma", "cw", "transfer", "flip", "collision"),
    ),
    "xor": Scope({"mnist": "paper-xor"}, ("clean", "fgsm", "igsm", "pgd", "cw", "generator")),
}


def checked_scope(paper: str, datasets: Sequence[str] = (), attacks: Sequence[str] = ()) -> Scope:
    """The part of a paper that was asked for. Clean accuracy is always measured."""
    whole = PAPERS[_known("paper", [paper], PAPERS)[0]]
    presets = {name: whole.presets[name] for name in _known("data set", datasets, whole.presets)}
    return Scope(presets, tuple(dict.fromkeys(["clean", *_known("attack", attacks, whole.attacks)])))


def _known(kind: str, names: Sequence[str], known: Collection[str]) -> list[str]:
    for name in names:
        if name.lower() not in known:
            raise InputError(f"Unknown {kind} {name!r}. {suggest(name, known)}")
    return [name.lower() for name in names] or list(known)

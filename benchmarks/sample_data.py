"""Generated data of each kind, as users' files and as a request to an export. Each has two learnable classes."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
import wfdb
from PIL import Image

Columns = dict[str, np.ndarray]
_BEATS_PER_RECORD, _SAMPLES_PER_BEAT, _RATE = 60, 80, 100


def _images(y: np.ndarray, rng: np.random.Generator, path: Path) -> Columns:
    """A bright bar on noise, upright or level."""
    x = rng.integers(120, size=(len(y), 16, 16), dtype=np.uint8)
    for row, (image, label) in enumerate(zip(x, y, strict=True)):
        (image.T if label else image)[rng.integers(3, 12) + np.arange(2)] += rng.integers(
            60, 135, dtype=np.uint8
        )
        (path / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(path / str(label) / f"{row}.png")
    return {"inputs": x}


def _table(y: np.ndarray, rng: np.random.Generator, path: Path) -> Columns:
    x = {f"size{place}": rng.normal(10 + y * place / 8).round(2) for place in range(12)}
    for place in range(4):
        x[f"kind{place}"] = np.array(list("abcdefg"))[rng.integers(6, size=len(y)) + y]
    pd.DataFrame(x | {"label": y}).to_csv(path, index=False)
    return x


def _texts(y: np.ndarray, rng: np.random.Generator, path: Path) -> Columns:
    """Made-up words, of which each class favours some."""
    letters = np.random.default_rng(0).choice(list("aeioudklmnprst"), (600, 6))
    words = np.array(["".join(word) for word in letters])
    texts = [" ".join(row) for row in words[rng.integers(450, size=(len(y), 12)) + 150 * y[:, None]]]
    pd.DataFrame({"text": texts, "label": y}).to_csv(path, index=False)
    return {"inputs": np.array(texts)}


def _records(y: np.ndarray, rng: np.random.Generator, path: Path) -> Columns:
    """ECG beats that are narrow and point up, or wide and point down."""
    path.mkdir()
    times = np.arange(_SAMPLES_PER_BEAT) - _SAMPLES_PER_BEAT // 2
    shapes = np.array([1.2 * np.exp(-((times / 2) ** 2)), -1.5 * np.exp(-((times / 6) ** 2))])
    beats = shapes[y] * rng.uniform(0.3, 1.3, (len(y), 1)) + rng.normal(0, 0.05, (len(y), len(times)))
    records = int(np.clip(len(y) // _BEATS_PER_RECORD, 1, 25))
    for number, rows in enumerate(np.array_split(np.arange(len(y)), records)):
        name, peaks = f"r{number}", np.arange(len(rows)) * len(times) - times[0]
        wfdb.wrsamp(name, _RATE, ["mV"], ["II"], beats[rows].reshape(-1, 1), fmt=["16"], write_dir=str(path))
        wfdb.wrann(name, "atr", peaks, ["NV"[label] for label in y[rows]], write_dir=str(path))
    return {"inputs": beats}


KINDS: dict[str, Callable[[np.ndarray, np.random.Generator, Path], Columns]] = {
    "image": _images,
    "table": _table,
    "text": _texts,
    "signal": _records,
}


def written(kind: str, rows: int, folder: Path) -> Path:
    """The file or folder of `rows` inputs. The same inputs lie beside it as arrays, with the suffix `.npz`."""
    path = folder / f"{kind}-{rows}{'.csv' if kind in ('table', 'text') else ''}"
    if not path.exists():
        rng = np.random.default_rng(rows)
        np.savez(path.with_suffix(".npz"), **KINDS[kind](rng.integers(2, size=rows), rng, path))
    return path

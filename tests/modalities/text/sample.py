"""Short reviews that are easy to learn, as a user's CSV file."""

from pathlib import Path

import numpy as np
import pandas as pd

TELLING = {
    "angry": ["terrible", "awful", "broken", "worst"],
    "asking": ["question", "whether", "schedule", "wondering"],
    "happy": ["great", "lovely", "thanks", "perfect"],
}
FILLER = ["the", "flight", "was", "crew", "today", "seat", "and", "our", "café"]


def sample_frame(rows: int = 300) -> pd.DataFrame:
    """Three words of each text tell its class, so that one edit need not hide it."""
    rng = np.random.default_rng(0)
    labels = np.array([*TELLING])[rng.permutation(rows) % 3]
    texts = [
        " ".join(rng.permutation([*rng.choice(TELLING[name], 3), *rng.choice(FILLER, 3)])) for name in labels
    ]
    return pd.DataFrame({"id": np.arange(rows), "text": texts, "label": labels})


def sample_arrays(rows: int = 300) -> tuple[np.ndarray, np.ndarray]:
    frame = sample_frame(rows)
    return frame["text"].to_numpy(object), pd.factorize(frame["label"], sort=True)[0].astype(np.int32)


def write_sample(folder: Path) -> Path:
    path = folder / "reviews.csv"
    sample_frame().to_csv(path, index=False)
    return path


def spam_arrays(rows: int = 240) -> tuple[np.ndarray, np.ndarray]:
    """Class 1 has one to three telling words among harmless ones."""
    rng, y = np.random.default_rng(0), (np.arange(rows) % 3 == 0).astype(np.int32)
    harmless, telling = [*FILLER, "lunch", "tomorrow", "mum"], ["prize", "winner", "cash", "claim"]
    words = ([*rng.choice(telling, label * rng.integers(1, 4)), *rng.choice(harmless, 3)] for label in y)
    return np.array([" ".join(rng.permutation(own)) for own in words], object), y

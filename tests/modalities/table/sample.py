"""A small table that is easy to learn, as a user's CSV file."""

from pathlib import Path

import keras
import numpy as np
import pandas as pd


def sample_frame(rows: int = 300) -> pd.DataFrame:
    """Three measurements tell the class. The other columns are noise, of the kinds that trip readers up."""
    rng = np.random.default_rng(0)
    y = rng.permutation(rows) % 3
    return pd.DataFrame(
        {
            "order id": rng.permutation(rows) + 1000,
            "length": (10 + 4 * y + rng.normal(size=rows)).round(2),
            "weight (g/m)": (50 - 12 * y + 3 * rng.normal(size=rows)).round(1),
            "knots": 20 * (y == 1) + rng.integers(8, size=rows),
            "moisture": np.where(rng.random(rows) < 0.1, np.nan, rng.random(rows).round(2)),
            "mill": rng.choice(["north", "south", "Åre"], rows),
            "label": np.array(["ash", "oak", "pine"])[y],
        }
    )


def write_sample(folder: Path) -> Path:
    path = folder / "boards.csv"
    sample_frame().to_csv(path, index=False)
    return path


def own_network(vocabulary, spare=1):
    raw = {"rate": keras.Input((1,), name="rate"), "kind": keras.Input((1,), dtype="string", name="kind")}
    lookup = keras.layers.StringLookup(vocabulary=vocabulary, num_oov_indices=spare, output_mode="one_hot")
    return keras.Model(
        raw, keras.layers.Concatenate()([raw["rate"], keras.ops.cast(lookup(raw["kind"]), "float32")])
    )


def table(rate, kind):
    return {"rate": np.array(rate, np.float32), "kind": np.array(kind, object)}

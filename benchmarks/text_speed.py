"""`predict` on a text run against scikit-learn's character TF-IDF pipeline, in CPU time.

The pipeline is fitted on every tenth row of FILE, a CSV with the columns `label` and `text`. Both then label all of it.
Importing the libraries is not timed.
"""

import pickle
import time
from collections.abc import Callable
from pathlib import Path

import click
import numpy as np
import pandas as pd
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC

from mtd_tf import load, predict


def cpu_seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


@click.command(help=__doc__)
@click.argument("run")
@click.argument("file", type=click.Path(exists=True, path_type=Path))
def main(run: str, file: Path) -> None:
    def read() -> pd.DataFrame:
        return pd.read_csv(file, keep_default_na=False)

    rows = read()
    pipeline = make_pipeline(TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5)), LinearSVC())
    stored = pickle.dumps(pipeline.fit(rows["text"][::10], rows["label"][::10]))
    click.echo(f"{len(rows):,} texts, {rows['text'].str.len().sum():,} characters")
    ours = cpu_seconds(lambda: predict(run, file))
    theirs = cpu_seconds(lambda: pickle.loads(stored).predict(read()["text"]))
    click.echo(f"with loading: {ours:.1f} s against {theirs:.1f} s, {theirs / ours:.2f} times as fast")

    model, texts = load(run), np.array(rows["text"], object)
    model.decide(texts[:1])
    ours, theirs = cpu_seconds(lambda: model.decide(texts)), cpu_seconds(lambda: pipeline.predict(texts))
    click.echo(f"once loaded: {ours:.1f} s against {theirs:.1f} s, {theirs / ours:.2f} times as fast")


if __name__ == "__main__":
    main()

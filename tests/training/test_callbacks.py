import csv
import logging

import keras
import numpy as np
import pytest
import tensorflow as tf

import mtd_tf
from mtd_tf import InputError
from mtd_tf.core import progress
from mtd_tf.training.callbacks import attached, jobs_for
from tests.networks import SMALL_RUN

ONE_HARDENED = SMALL_RUN | {"pool.n": 1, "pool.k": 1, "training.method": "pgd", "training.ramp": 0.4}


class Recorder(keras.callbacks.Callback):
    def __init__(self, stop=False):
        super().__init__()
        self.seen, self.stop = {}, stop

    def on_epoch_end(self, epoch, logs):
        self.seen.setdefault(self.model.name, []).append(dict(logs))
        self.model.stop_training |= self.stop


def events(folder):
    records = tf.data.TFRecordDataset(list(map(str, folder.rglob("events.*"))))
    return [tf.compat.v1.Event.FromString(record.numpy()) for record in records]


def test_each_member_gets_its_own_logs_and_trains_as_it_would_unwatched(small_run, tmp_path, capsys):
    pytest.importorskip("tensorboard")
    recorder = Recorder()
    logs = [keras.callbacks.TensorBoard(tmp_path / "board"), keras.callbacks.CSVLogger(tmp_path / "log.csv")]
    run = mtd_tf.train("digits", out=tmp_path / "watched", overrides=SMALL_RUN, callbacks=[*logs, recorder])
    assert capsys.readouterr().err.count("Trained ") == len(recorder.seen) == 3
    for name, seen in recorder.seen.items():
        losses = [figures["val_loss"] for figures in seen]
        rows = csv.DictReader((tmp_path / f"log-{name}.csv").read_text().splitlines())
        assert len(losses) == 10 and [float(row["val_loss"]) for row in rows] == losses
        values = [
            v for event in events(tmp_path / "board" / name / "validation") for v in event.summary.value
        ]
        assert [tf.make_ndarray(v.tensor) for v in values if v.tag == "epoch_loss"] == pytest.approx(losses)
    for watched, unwatched in zip(mtd_tf.load(run).weights, mtd_tf.load(small_run).weights, strict=True):
        np.testing.assert_array_equal(watched, unwatched)


@pytest.mark.parametrize(("by_itself", "checkpoints"), [(True, 5), (False, 6)])
def test_a_hardened_member_stops_only_after_the_whole_budget(tmp_path, by_itself, checkpoints):
    recorder = Recorder(stop=by_itself)
    never_better = keras.callbacks.EarlyStopping("val_accuracy", min_delta=2)
    run = mtd_tf.train(
        "digits", out=tmp_path / "run", overrides=ONE_HARDENED, callbacks=[never_better, recorder]
    )
    lengths = {"val_robust_accuracy" in seen[0]: len(seen) for seen in recorder.seen.values()}
    assert lengths == {True: checkpoints, False: checkpoints - 4}
    bias = mtd_tf.load(run).members[0].get_weights()[-1]
    assert bias.any(), "The member went back to its first weights"


def test_tensorboard_never_gets_a_key(keyed_members, tmp_path):
    pytest.importorskip("tensorboard")
    board = keras.callbacks.TensorBoard(tmp_path, histogram_freq=1)
    with attached([board], keyed_members[0], keras.optimizers.SGD(), epochs=1, ramp=0) as hooks:
        hooks.on_epoch_end(0, {"loss": 1.0})
    tags = {value.tag for event in events(tmp_path) for value in event.summary.value}
    assert tags == {"epoch_loss", "epoch_learning_rate"}


@pytest.mark.parametrize(
    ("callback", "options", "message"),
    [
        (keras.callbacks.ReduceLROnPlateau(), {}, "training.learning_rate"),
        (keras.callbacks.ModelCheckpoint("best.keras"), {}, "best checkpoint"),
        (keras.callbacks.EarlyStopping("val_acuracy"), {}, "Did you mean 'val_accuracy'"),
        (keras.callbacks.TensorBoard(write_images=True), {}, "secret weights"),
        (keras.callbacks.EarlyStopping, {}, "a list of Keras callbacks"),
        (Recorder(), {"jobs": 2}, "Recorder must run in this process"),
    ],
)
def test_a_callback_that_cannot_work_is_refused_before_anything_is_made(tmp_path, callback, options, message):
    with pytest.raises(InputError, match=message):
        mtd_tf.run("digits", out=tmp_path / "run", callbacks=[callback], **options)
    assert not (tmp_path / "run").exists()


def test_only_the_users_own_callbacks_keep_training_in_this_process():
    assert jobs_for([keras.callbacks.EarlyStopping()], None, None) is None
    assert jobs_for([Recorder()], None, None) == 1


def test_progress_is_shown_unless_the_program_chose_a_level(capsys, caplog):
    with progress.shown():
        progress.log.info("going")
        progress.log.warning("beware")
    progress.log.info("afterwards")
    with caplog.at_level(logging.WARNING, "mtd_tf"), progress.shown():
        progress.log.info("silenced")
    assert (capsys.readouterr().err, caplog.messages) == ("going\n", ["beware"])

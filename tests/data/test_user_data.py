"""Users' tables and texts: whose each row is, which split it is in, and the forms that they come in."""

import unicodedata

import keras
import numpy as np
import pandas as pd
import pytest

import mtd_tf
from mtd_tf.core.errors import InputError
from mtd_tf.data.arrays import from_memory
from mtd_tf.data.labels import refuse_typos
from mtd_tf.data.split_columns import find_group
from mtd_tf.runs.commands.init import init
from mtd_tf.runs.commands.train import keep_copy
from mtd_tf.runs.config.loading import load_config
from mtd_tf.runs.config.resolving import config_for, refuse_inferred, resolve
from mtd_tf.runs.store.models import reread

ROWS = np.arange(600)


def visits(**columns):
    """The whole part of `spend` is the customer's number."""
    customer = ROWS % 60
    labels = np.array(["No", "Yes"])[customer % 2]
    kinds = np.array(["card", "cash", "wire"])[ROWS % 3]
    return pd.DataFrame({"spend": customer + ROWS / 1024, "method": kinds, **columns, "label": labels})


def read(data, **settings):
    overrides = {key.replace("__", "."): value for key, value in settings.items()}
    overrides["training.epochs"] = 1  # Spares the trial of architectures.
    return resolve(*config_for(None, data, label=None, overrides=overrides))


def saved(frame, path, **options):
    frame.to_csv(path, index=False, **options)
    return path


def customers(split):
    if isinstance(split.x, dict):
        return set(split.x["spend"].astype(int))
    return {text.split()[1] for text in split.x}


@pytest.mark.parametrize("in_file", [True, False])
@pytest.mark.parametrize("is_text", [True, False])
def test_a_customers_rows_stay_in_one_split_and_the_id_is_no_input(is_text, in_file, tmp_path):
    frame = visits(customerId=[f"{'C' if row % 7 else 'c'}{row % 60}" for row in ROWS])
    if is_text:
        frame = frame[["customerId", "label"]].assign(
            text=[f"customer {row % 60} wrote note {row}" for row in ROWS]
        )
    config, data = read(saved(frame, tmp_path / "a.csv") if in_file else frame)
    assert config.data.group == "customerId"
    assert sum(len(customers(split)) for split in (data.train, data.validation, data.test)) == 60
    assert is_text or list(data.train.x) == ["spend", "method"]
    keep_copy(data, tmp_path / "data.npz")
    for source in (frame, tmp_path / "data.npz"):
        assert reread(config, source, data.classes).fingerprint == data.fingerprint


def test_grouping_can_be_switched_off_or_pointed_at_any_column():
    _, data = read(visits(customer_id=ROWS % 60), data__group="off")
    assert customers(data.test) & customers(data.train)
    _, data = read(visits(shop=ROWS % 60), data__group="Shop")
    assert not customers(data.test) & customers(data.train)
    for key in ("data__group", "data__split"):
        with pytest.raises(InputError, match="no column 'shp'"):
            read(visits(shop=ROWS % 60), **{key: "shp"})


def test_a_partitioned_pool_keeps_customers_apart_once_that_is_written_down(tmp_path):
    path = saved(visits(user_id=ROWS % 60), tmp_path / "a.csv")
    (tmp_path / "a.yaml").write_text(init(data=path, overrides={"data.partition": "sample"}))
    given = load_config(tmp_path / "a.yaml")
    config, data = resolve(given)
    refuse_inferred(given, config)
    assert given.data.group == "user_id"
    assert not customers(data.test) & (customers(data.train) | customers(data.validation))


@pytest.mark.parametrize(
    ("columns", "group"),
    [
        ({"store_id": ROWS % 5}, None),
        ({"country_id": ROWS % 90}, None),
        ({"uv_index": ROWS % 90}, None),
        ({"id": ROWS}, None),
        ({"patient": ROWS % 30}, "patient"),
        ({"who": [f"K-{row % 90:04}" for row in ROWS]}, "who"),
        ({"order_id": ROWS % 300, "userid": ROWS % 30}, "userid"),
        ({"tweet_id": ROWS % 599, "author": ROWS % 30}, "author"),
    ],
)
def test_ids_are_told_from_categories(columns, group):
    assert find_group(pd.DataFrame(columns), []) == group


def test_an_unclear_id_is_asked_about():
    with pytest.raises(InputError, match="could be an id or a category"):
        read(visits(store_id=ROWS % 25))
    assert "store_id" in read(visits(store_id=ROWS % 25), table__columns={"store_id": "category"})[1].train.x
    with pytest.raises(InputError, match="Several id columns repeat: user_id, item_id"):
        read(visits(user_id=ROWS % 60, item_id=ROWS % 77))


def test_a_split_column_is_the_split_and_no_input():
    parts = np.array(["Train"] * 400 + ["dev"] * 50 + ["test "] * 150, object)
    _, data = read(visits(split=parts))
    assert [len(data.train), len(data.validation), len(data.test)] == [400, 50, 150]
    assert "split" not in data.train.x
    with pytest.raises(InputError, match="60 values of 'user_id' both in and outside"):
        read(visits(split=parts, user_id=ROWS % 60))
    parts[7] = "trian"
    with pytest.raises(InputError, match="Row 7, column 'split': 'trian'"):
        read(visits(split=parts))
    assert "travel" in read(visits(travel=np.array(["train", "bus"])[ROWS % 2]))[1].train.x


def test_accents_in_labels_are_one_however_they_are_encoded():
    labels = [unicodedata.normalize("NFD" if row % 3 else "NFC", ["reçu", "payé"][row % 2]) for row in ROWS]
    assert read(visits().assign(label=labels))[1].classes == ["payé", "reçu"]


def test_slips_in_labels_are_named_with_their_rows(tmp_path):
    frame = visits()
    frame.loc[[4, 8, 9], "label"] = ["No.", "Yse", "Yse"]
    with pytest.raises(InputError, match=r"'No\.' for 'No' in row 6; 'Yse' for 'Yes' in rows 10, 11"):
        read(saved(frame, tmp_path / "a.csv"))
    assert len(read(frame, data__check_labels=False)[1].classes) == 4


@pytest.mark.parametrize("classes", [("A", "A-"), ("type a", "type b"), ("grade1", "grade12"), ("10", "100")])
def test_a_rare_class_of_a_series_is_no_slip(classes):
    y = (ROWS == 0).astype(int)
    assert refuse_typos(y, classes, pd.Index(ROWS)) is None


@pytest.mark.parametrize("label", [None, "Yes"])
@pytest.mark.parametrize("columns", [["spend", "method", "label"], ["label", "note"]])
def test_a_file_without_a_header_is_told_so(columns, label, tmp_path):
    frame = visits(note=[f"a note of some {'x' * row}" for row in ROWS])[columns]
    with pytest.raises(InputError, match="has no header"):
        read(saved(frame, tmp_path / "a.csv", header=False), data__label=label)


def test_a_label_column_may_be_named_after_a_class(tmp_path):
    frame = visits().rename(columns={"label": "fraud"}).replace({"Yes": "fraud"})
    assert read(saved(frame, tmp_path / "a.csv"))[1].classes == ["No", "fraud"]


def test_workbooks_and_json_lines_equal_the_csv_file(tmp_path):
    frame = visits(age=np.where(ROWS % 9, ROWS % 70, np.nan), code=np.array(["NA", "080", "é"])[ROWS % 3])
    frame.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    with pd.ExcelWriter(tmp_path / "a.xlsx") as book:
        pd.DataFrame({"Notes": ["Made up"]}).to_excel(book, sheet_name="About", index=False)
        frame.to_excel(book, sheet_name="Data", index=False, startrow=2)
    saved(frame, tmp_path / "a.csv")
    assert len({read(tmp_path / f"a.{kind}")[1].fingerprint for kind in ("csv", "xlsx", "jsonl")}) == 1


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "a,label\né,b\n", "UTF-8 text. Save it"),
        ("a.txt", "a\tlabel\né\tb\n", "UTF-8 text. Save it"),
        ("a.jsonl", '{"a": "é"}\n', "UTF-8 text. Save it"),
        ("a.yaml", "name: é\n", "UTF-8 text. Save it"),
        ("a.jsonl", '{"a": 1}\n\n[1]\n', "line 3 is not one JSON object"),
        ("a.xlsx", "a,label\n", "not an Excel workbook"),
    ],
)
def test_an_unreadable_file_is_told_how_to_mend(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content.encode("latin-1"))
    with pytest.raises(InputError, match=message):
        (load_config if name == "a.yaml" else read)(tmp_path / name)


@pytest.mark.parametrize("name", ["No", "off", "True", "010", "12:30", "2024-01-31"])
def test_a_class_keeps_its_name_in_yaml(name, tmp_path):
    (tmp_path / "a.yaml").write_text(f"audit: {{benign: {name}, all_k: yes}}\ndata: {{classes: [{name}, b]}}")
    config = load_config(tmp_path / "a.yaml")
    assert (config.audit.benign, config.data.classes, config.audit.all_k) == (name, [name, "b"], True)
    assert load_config(overrides=[f"audit.benign={name}"]).audit.benign == name


@pytest.mark.parametrize("in_file", [True, False])
def test_one_overlong_text_is_left_out_and_counted(in_file, tmp_path, caplog):
    frame = visits(text=[f"note number {row}" for row in ROWS])[["text", "label"]]
    frame.loc[5, "text"] = "long " * 500_000
    _, data = read(saved(frame, tmp_path / "a.csv") if in_file else frame)
    assert data.fingerprint == read(frame.drop(index=5))[1].fingerprint
    assert "Left out 1 rows whose text has over 2,000,000 characters" in caplog.text


@pytest.mark.parametrize("label_mode", ["int", "binary", "categorical"])
def test_datasets_from_folders_keep_their_class_names_and_their_split(label_mode, tmp_path):
    for row in range(60):
        folder = tmp_path / ["pos", "neg"][row % 2]
        folder.mkdir(exist_ok=True)
        (folder / f"{row}.txt").write_text(f"{folder.name} note {row}")
    train, held_out = keras.utils.text_dataset_from_directory(
        tmp_path,
        label_mode=label_mode,
        class_names=["pos", "neg"],
        validation_split=0.25,
        subset="both",
        seed=0,
    )
    config, data = read((train.cache().prefetch(1), held_out.prefetch(1)))
    assert config.data.classes == data.classes == ["pos", "neg"]
    assert set(data.test.x) == {text.decode() for texts, _ in held_out for text in texts.numpy()}
    assert [text[:3] for text in data.train.x] == [data.classes[place] for place in data.train.y]
    with pytest.raises(InputError, match="such as the held-out one"):
        from_memory((train, held_out), None, labelled=True)


@pytest.mark.usefixtures("bare_reports")
def test_an_audit_on_other_data_leaves_out_the_customers_that_the_pool_knows(tmp_path):
    old = visits(customer_id=ROWS % 60)
    small = {"pool.n": 1, "training.method": "plain", "training.epochs": 5, "pool.architectures": ["mlp"]}
    data = saved(old.assign(spend=old["spend"] + 100 * (ROWS % 2)), tmp_path / "old.csv")
    run = mtd_tf.train(data=data, out=tmp_path / "run", overrides=small, jobs=1)
    held_out = customers(read(data)[1].test)
    new = saved(old.assign(spend=old["spend"] + 100 * (ROWS % 2) + 1 / 2048), tmp_path / "new.csv")
    report = mtd_tf.evaluate(run, data=new, attacks=["noise"])
    assert set(report.x["spend"].astype(int)) == held_out and len(held_out) == 12

"""The named tables: the KDD Cup 1999 network connections, features of phishing URLs, and Ethereum accounts."""

import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import keras
import numpy as np
import pandas as pd

from mtd_tf.core.errors import InputError
from mtd_tf.core.progress import log
from mtd_tf.data.delimited import name_key
from mtd_tf.data.folders import VARIABLE, cache_folder, downloading, local_copy
from mtd_tf.data.rows import Rows
from mtd_tf.data.settings import DataSettings
from mtd_tf.data.sheets import find_column, read_sheet
from mtd_tf.modalities.modality import Modality

TRAINING_FILE, TEST_FILE = "kddcup.data_10_percent.gz", "corrected.gz"

FEATURES = """duration protocol_type service flag src_bytes dst_bytes land wrong_fragment urgent hot
    num_failed_logins logged_in num_compromised root_shell su_attempted num_root num_file_creations num_shells
    num_access_files num_outbound_cmds is_host_login is_guest_login count srv_count serror_rate
    srv_serror_rate rerror_rate srv_rerror_rate same_srv_rate diff_srv_rate srv_diff_host_rate dst_host_count
    dst_host_srv_count dst_host_same_srv_rate dst_host_diff_srv_rate dst_host_same_src_port_rate
    dst_host_srv_diff_host_rate dst_host_serror_rate dst_host_srv_serror_rate dst_host_rerror_rate
    dst_host_srv_rerror_rate""".split()  # noqa: SIM905

_ORIGIN = "https://kdd.ics.uci.edu/databases/kddcup99/"
_SHA256 = {
    TRAINING_FILE: "8045aca0d84e70e622d1148d7df782496f6333bf6eb979a1b0837c42a9fd9561",
    TEST_FILE: "abd8165508378859b07e38537271f0ebf8a4d7319f643188cd7361e939a05c43",
}
_TEXT_COLUMNS = ("protocol_type", "service", "flag", "label")
# With the 17 attacks that only the test file has, sorted as the contest scored them.
_ATTACKS = {
    "normal": "normal",
    "dos": "back land neptune pod smurf teardrop apache2 mailbomb processtable udpstorm",
    "probe": "ipsweep nmap portsweep satan mscan saint",
    "u2r": "buffer_overflow loadmodule perl rootkit httptunnel ps sqlattack xterm",
    "r2l": "ftp_write guess_passwd imap multihop phf spy warezclient warezmaster "
    "named sendmail snmpgetattack snmpguess worm xlock xsnoop",
}
_CATEGORY = {attack: category for category, attacks in _ATTACKS.items() for attack in attacks.split()}
_PARTS = ("train", "test")
_ETHEREUM_LEAKS = ("Index", "Address", "ERC20 most sent token type", "ERC20_most_rec_token_type")
"""The counter's range, and the ways in which the token names are empty, follow the label."""


def kdd99(settings: DataSettings, modality: Modality) -> Rows:
    """The KDD Cup 1999 connections (Stolfo, Fan, Lee, Prodromidis and Chan; UCI KDD Archive).

    The paper's protocol is the 10% file as it is, with its 23 labels. The realistic one trains on that
    file's distinct rows, tests on `corrected` as published, and has the contest's five categories."""
    table, part = read_connections(TRAINING_FILE), None
    if settings.protocol == "realistic":
        train, test = table.drop_duplicates(), read_connections(TEST_FILE)
        log.info("Left out %s duplicate training rows", f"{len(table) - len(train):,}")
        table = pd.concat([train, test], ignore_index=True)
        table["label"] = table["label"].map(_CATEGORY)
        part = np.array(["train", "test"], object).repeat([len(train), len(test)])
    labels = table.pop("label").to_numpy(object)
    return replace(modality.reader.convert(table), labels=labels, part=part, details=table)


def read_connections(name: str) -> pd.DataFrame:
    """One of the published files, with column names and without the dot after each label."""
    path, names = _located(name), [*FEATURES, "label"]
    types = {column: "category" if column in _TEXT_COLUMNS else "float32" for column in names}
    damaged = InputError(f"{path} is damaged, or is not KDD99's {name}. Get it again from {_ORIGIN}")
    try:
        table = pd.read_csv(path, names=names, dtype=types)
    except (OSError, EOFError, ValueError, zlib.error):
        raise damaged from None
    table["label"] = table["label"].map(lambda label: label.removesuffix("."), na_action="ignore")
    if table.empty or not table["label"].isin(_CATEGORY).all():
        raise damaged
    return table


def _located(name: str) -> Path:
    if path := local_copy(f"kdd99/{name}"):
        return path
    folder = cache_folder("kdd99")
    if not (folder / name).exists():
        log.info("Downloading %s. This is done once.", name)
    url, place = _ORIGIN + name, {"cache_dir": str(folder), "cache_subdir": "."}
    with downloading(f"Could not download {url}. Check the network, or put the file in ${VARIABLE}/kdd99/."):
        return Path(keras.utils.get_file(name, url, file_hash=_SHA256[name], **place))


def url_phishing(settings: DataSettings, modality: Modality) -> Rows:
    """Phishing and legitimate URLs (Hannousse and Yahiouche), in TabularBench's 63 columns. Each file is a split."""
    how = (
        "Get Hannousse and Yahiouche's table from https://doi.org/10.17632/c2gw7fy2j4, keep `status` and the 63 "
        "columns of TabularBench's URL task, and put a fifth of the rows in test.csv."
    )
    return _two_files("url-phishing", "status", how, modality)


def ethereum(settings: DataSettings, modality: Modality) -> Rows:
    """Honest and fraudulent accounts (Aliyev), without the columns that give the label away. Each file is a split."""
    how = (
        'Get Vagif Aliyev\'s "Ethereum Fraud Detection Dataset" from Kaggle, and put a third of the rows, '
        "drawn at random, in test.csv."
    )
    return _two_files("ethereum", "FLAG", how, modality, without=_ETHEREUM_LEAKS)


def _two_files(name: str, label: str, how: str, modality: Modality, without: Sequence[str] = ()) -> Rows:
    frames, labels, folder = [], [], name.replace("-", "_")
    for part in _PARTS:
        if (path := local_copy(f"{folder}/{part}.csv")) is None:
            raise InputError(f"{name} needs train.csv and test.csv in ${VARIABLE}/{folder}/. {how}")
        frame = read_sheet(path, [label])
        labels.append(frame.pop(find_column(frame, label, path)).to_numpy(object))
        frames.append(frame[[column for column in frame if name_key(column) not in map(name_key, without)]])
    if set(frames[0]) != set(frames[1]):
        raise InputError(f"train.csv and test.csv in ${VARIABLE}/{folder}/ must have the same columns.")
    table = pd.concat(frames, ignore_index=True)
    parts = np.array(_PARTS, object).repeat([*map(len, frames)])
    return replace(modality.reader.convert(table), labels=np.concatenate(labels), part=parts, details=table)

"""Validation rows that are selected by groups or by time."""

import numpy as np
import pandas as pd
import pytest

from flower_base.errors import RemoteSafeError, UserError
from flower_dmlp.cli.files import read_training_data
from flower_dmlp.config import DmlpConfig
from flower_dmlp.inference.label_holder_record import add_label_holder_metadata
from flower_dmlp.node.labels import Labels
from flower_dmlp.node.validation import select_custom_validation_rows
from flower_dmlp.rows import Rows
from tests.dmlp.federation import make_node, train_model

ROW_INDEX = np.arange(600)


def select_validation_rows(y=ROW_INDEX % 2, **split_column):
    data = Rows(ROW_INDEX[:, None], y, **split_column)
    return select_custom_validation_rows(data, ROW_INDEX, Labels.from_array(y, regression=False), DmlpConfig())


def test_time_split_holds_out_latest_rows():
    month_offsets = ROW_INDEX * 7 % 20
    months = np.datetime64("2020-01") + month_offsets.astype("m8[M]")
    assert select_validation_rows(times=months).tolist() == (month_offsets >= 17).tolist()


def test_group_split_holds_out_whole_groups():
    groups = np.where(ROW_INDEX < 300, "large", (ROW_INDEX // 10).astype(str))
    validation_mask = select_validation_rows(groups=groups)
    assert validation_mask.sum() == 90
    assert set(groups[validation_mask]).isdisjoint(groups[~validation_mask])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"groups": ["one"] * 600}, "over half"),
        ({"times": ROW_INDEX > 100}, "over half"),
        ({"times": np.where(ROW_INDEX, ROW_INDEX, np.nan)}, "empty cells"),
        ({"times": ROW_INDEX, "y": (ROW_INDEX > 590) * 1}, "A class has only validation rows"),
        ({"times": ROW_INDEX, "groups": ROW_INDEX}, "Choose one"),
    ],
)
def test_unusable_split_column_is_rejected(arguments, message):
    with pytest.raises(RemoteSafeError, match=message):
        select_validation_rows(**arguments)


@pytest.mark.parametrize("share_labels_with", [[], ["a"]], ids=["encrypted", "gossip"])
def test_group_split_exposes_memorized_groups(share_labels_with):
    rng = np.random.default_rng(0)
    households = ROW_INDEX // 6
    y = rng.integers(2, size=100)[households]
    x = rng.normal(size=(100, 60))[households]

    def compute_validation_loss(groups):
        b = make_node("b", Rows(x[:, :30], y, ROW_INDEX, groups=groups), share_labels_with=share_labels_with)
        a = make_node("a", Rows(x[:, 30:], None, ROW_INDEX), accept_labels_from=["b"])
        training = train_model([a, b], DmlpConfig(max_rounds=4))
        return add_label_holder_metadata(training, b.identity).contributions["b"].loss

    assert compute_validation_loss(groups=None) < 0.5 < 0.6 < compute_validation_loss(groups=households)


@pytest.fixture
def table_path(tmp_path):
    table = pd.DataFrame({"y": [0, 1], "x": 1, "Day": ["30/01/2020", "01/02/2020"], "shop": "a"})
    table.to_csv(tmp_path / "a.csv", index=False)
    return tmp_path / "a.csv"


def test_time_column_is_read_from_file_and_is_no_feature(table_path):
    rows = read_training_data(table_path, "y", None, (), {}, None, None, time_column="day")
    assert list(rows.x) == ["x", "shop"]
    assert rows.times.argmax() == 1


def test_text_time_column_is_rejected(table_path):
    with pytest.raises(UserError, match="holds text"):
        read_training_data(table_path, "y", None, (), {}, None, None, time_column="shop")

import numpy as np
import pandas as pd
import pytest

from flower_base.files.value_drift import ValueProfile

YEAR_HOURS = 8766


def make_table(row_count, seed):
    rng = np.random.default_rng(seed)
    history = rng.normal(size=(row_count, 4)).cumsum(axis=1) / np.sqrt([1, 2, 3, 4])
    columns = {
        "income": rng.lognormal(10, 0.8, row_count).round(2),
        "weight": rng.normal(75, 12, row_count).round(),
        "height": rng.normal(172, 9, row_count).round(),
        "gain": rng.lognormal(8, 1, row_count) * (rng.random(row_count) < 0.1),
        "fee": np.where(rng.random(row_count) < 0.8, 9.99, rng.uniform(1, 3, row_count)),
        "late_count": rng.poisson(1, row_count),
        "year": rng.integers(2019, 2024, row_count),
        "is_summer": (season := rng.integers(4, size=row_count)) == 0,
        "is_winter": season == 1,
        "date": rng.uniform(50, 53, row_count) * YEAR_HOURS,
    }
    return pd.DataFrame(columns | {f"score_{index}": history[:, index] for index in range(4)}, dtype=float)


TRAINING_TABLE = make_table(2000, seed=0)
TABLE = make_table(1000, seed=1)
KINDS = ["date" if name == "date" else "number" for name in TABLE]
PROFILE = ValueProfile.model_validate_json(ValueProfile.from_values(TRAINING_TABLE.to_numpy(), KINDS).model_dump_json())


def find_drifted_columns(table, profile=PROFILE):
    values = table.to_numpy(float)
    is_drifted = profile.find_shifted_cells(values).any(axis=0)
    is_drifted[profile.find_swapped_columns(values)] = True
    return table.columns[is_drifted].tolist()


@pytest.mark.parametrize(
    ("name", "values"),
    [
        *((name, TABLE[name] * 100) for name in ("income", "gain", "fee", "score_0", "is_summer")),
        *((name, TABLE[name] / 100) for name in ("income", "gain", "score_0")),
        *((name, 0) for name in ("income", "gain", "late_count", "score_0", "is_summer", "date")),
        ("weight", TABLE["weight"] * 2.2),
        ("income", -TABLE["income"]),
        ("income", TABLE["income"].median()),
        ("income", TABLE["income"].mask(TABLE.index % 4 == 0, TABLE["income"] * 100)),
        ("income", TABLE["income"].mask(TABLE.index % 3 == 0, 0)),
        ("late_count", -1),
        ("date", TABLE["date"] - 50 * YEAR_HOURS),
    ],
)
def test_broken_column_is_found(name, values):
    assert find_drifted_columns(TABLE.assign(**{name: values})) == [name]


@pytest.mark.parametrize("names", [["weight", "height"], ["late_count", "is_summer"], ["score_0", "score_3"]])
def test_swapped_columns_are_found(names):
    table = TABLE.copy()
    table[names] = TABLE[names[::-1]].to_numpy()
    assert find_drifted_columns(table) == names


@pytest.mark.parametrize(
    "table",
    [
        TABLE * 1.1,
        TABLE.assign(date=TABLE["date"] + 6 * YEAR_HOURS, year=2029),
        TABLE.assign(date=55 * YEAR_HOURS, is_summer=1, is_winter=0),
        TABLE.assign(score_0=TABLE["score_0"] + 1),
        TABLE.nlargest(150, "income"),
        TABLE.assign(income=TABLE["income"].mask(TABLE.index < 5, 1e12)),
        TABLE.assign(income=np.nan),
        TABLE[:0],
    ],
    ids=["inflation", "later", "one month", "one deviation", "segment", "outliers", "missing", "empty"],
)
def test_ordinary_drift_passes(table):
    assert find_drifted_columns(table) == []


@pytest.mark.parametrize("training_row_count", [30, 2000])
def test_sampling_noise_passes(training_row_count):
    profile = ValueProfile.from_values(TRAINING_TABLE[:training_row_count].to_numpy(), KINDS)
    samples = [TABLE.sample(row_count, random_state=seed) for row_count in (1, 12, 50, 1000) for seed in range(10)]
    assert not any(find_drifted_columns(sample, profile) for sample in samples)


@pytest.mark.parametrize("training_fraction", [0.6, 0.8])
def test_bank_marketing_passes_out_of_time(real_data, training_fraction):
    """The Euribor falls from 5% to under 1% in this table."""
    table = pd.read_csv(real_data / "tables/bank_marketing.csv.gz", sep=";").select_dtypes("number")
    split = int(training_fraction * len(table))
    profile = ValueProfile.from_values(table[:split:8].to_numpy(float), ["number"] * table.shape[1])
    assert find_drifted_columns(table[split::4], profile) == []
    assert find_drifted_columns(table[split::4].eval("duration = duration / 60"), profile) == ["duration"]

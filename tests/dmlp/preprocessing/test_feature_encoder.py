"""The encoding of tables, arrays and sparse matrices."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from flower_base.errors import UserError
from flower_dmlp.preprocessing.arrays import to_dense
from flower_dmlp.preprocessing.feature_encoder import FeatureEncoder


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "Income": np.where(rng.random(200) < 0.1, np.nan, rng.lognormal(10, 2, 200)),
            "City": rng.choice(["Oslo", "Lima", "Pune", None], 200),
            "Joined": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 999, 200), "D"),
            "Note": [f"ticket {row} {rng.choice(['late refund', 'praise'])}" for row in range(200)],
            "Code": [f"c{row}" for row in range(200)],
            "Empty": np.nan,
        }
    )


def test_table_is_encoded_as_bounded_float32_inputs(table):
    encoder, inputs = FeatureEncoder.fit(table, "robust")
    assert inputs.dtype == np.float32
    assert np.abs(inputs).max() <= 8
    np.testing.assert_array_equal(encoder.transform(table), inputs)


def test_terms_are_frequent_categories_and_words(table):
    encoder, _ = FeatureEncoder.fit(table, "robust")
    terms = {column.name: set(column.terms) for column in encoder.columns if column.kind == "text"}
    assert terms == {"City": {"oslo", "lima", "pune", ""}, "Note": {"late", "refund", "praise"}, "Code": set()}


def test_columns_are_matched_by_name_in_any_order_and_case(table):
    encoder, inputs = FeatureEncoder.fit(table, "robust")
    reordered = table.iloc[:, ::-1].rename(columns=str.lower).assign(extra=1)
    reordered["city"] = reordered["city"].str.upper()
    np.testing.assert_array_equal(encoder.transform(reordered), inputs)


def test_row_encoding_does_not_depend_on_batch(table):
    encoder, inputs = FeatureEncoder.fit(table, "robust")
    for row in range(0, 200, 23):
        np.testing.assert_array_equal(encoder.transform(table.iloc[[row]])[0], inputs[row])


def test_transform_names_absent_column(table):
    encoder, _ = FeatureEncoder.fit(table, "robust")
    with pytest.raises(UserError, match="lacks: City"):
        encoder.transform(table.drop(columns="City"))


def test_transform_rejects_text_in_numeric_column(table):
    encoder, _ = FeatureEncoder.fit(table, "robust")
    with pytest.raises(UserError, match="'Income' held numbers"):
        encoder.transform(table.assign(Income="a lot"))


def test_transform_rejects_array_of_other_width():
    encoder, _ = FeatureEncoder.fit(np.eye(3), "robust")
    with pytest.raises(UserError, match="same columns"):
        encoder.transform(np.eye(4))


@pytest.mark.parametrize("unknown_city", ["Kyiv", None])
def test_unknown_category_is_imputed_with_training_frequencies(unknown_city):
    encoder, _ = FeatureEncoder.fit(pd.DataFrame({"city": ["Oslo"] * 3 + ["Lima"] * 9}), "robust")
    inputs, is_missing = encoder.transform_with_missing(pd.DataFrame({"city": [unknown_city, "Oslo"]}), np.array([0]))
    np.testing.assert_allclose(inputs, [[0.75, 0.25], [0, 1]], atol=1e-6)
    assert is_missing.tolist() == [[True], [False]]


def test_unknown_category_is_encoded_as_rare_if_training_had_many_rare_ones():
    cities = ["Oslo", "Lima"] * 100 + [f"village {index}" for index in range(40)]
    encoder, training_inputs = FeatureEncoder.fit(pd.DataFrame({"city": cities}), "robust")
    inputs = encoder.transform(pd.DataFrame({"city": ["Kyiv"]}))
    assert inputs.tolist() == training_inputs[-1:].tolist() == [[0, 0]]


@pytest.mark.parametrize("mode", ["robust", "min-max", "plain", "raw"])
@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array, pd.DataFrame])
def test_numbers_are_clipped_to_training_range(mode, container):
    rng = np.random.default_rng(0)
    x = np.c_[rng.lognormal(0, 3, 300), 1.7e9 + np.arange(300) * 1e4, -rng.poisson(0.1, 300)]
    encoder, _ = FeatureEncoder.fit(container(x), mode)
    inputs = encoder.transform(container(np.array([[1e12, 2e9, 5], [-1e3, 0, -99]])))
    expected = encoder.transform(container(np.array([x.max(axis=0), x.min(axis=0)])))
    np.testing.assert_allclose(to_dense(inputs), to_dense(expected), atol=1e-6)


@pytest.mark.parametrize("row_shape", [(1,), (2, 2)], ids=["table", "image"])
def test_raw_mode_preserves_values_within_training_range(row_shape):
    x = np.multiply.outer([-50.0, 0, 100, 255], np.ones(row_shape))
    encoder, inputs = FeatureEncoder.fit(x, "raw")
    np.testing.assert_array_equal(inputs, x.reshape(4, -1))
    assert encoder.transform(2 * x)[:, 0].tolist() == [-50, 0, 200, 255]


def test_later_date_is_clipped_but_keeps_its_weekday():
    dates = pd.DataFrame({"day": pd.date_range("2024-01-01", "2024-01-31")})
    encoder, training_inputs = FeatureEncoder.fit(dates, "robust")
    inputs = encoder.transform(dates + pd.Timedelta(weeks=26))
    assert (inputs[:, 0] == training_inputs[-1, 0]).all()
    np.testing.assert_allclose(inputs[:, 1:], training_inputs[:, 1:], atol=1e-6)


def test_image_pixels_share_one_range():
    images = np.zeros((10, 2, 2))
    images[::2, 0, 0] = 255
    encoder, inputs = FeatureEncoder.fit(images, "plain")
    assert encoder.transform(np.full((1, 2, 2), 999.0)).tolist() == [[inputs.max()] * 4]


def test_missing_value_in_complete_sparse_column_is_imputed_with_mean():
    encoder, inputs = FeatureEncoder.fit(sparse.csr_array([[10.0], [20], [30]]), "robust")
    assert encoder.transform(sparse.csr_array([[np.nan]])) == pytest.approx(inputs[1:2])


def test_missing_training_value_gets_median_and_indicator():
    _, inputs = FeatureEncoder.fit(np.array([[1.0], [2.0], [3.0], [np.nan]]), "robust")
    assert inputs[3, 0] == inputs[1, 0]
    assert inputs[:, 1].tolist() == [0, 0, 0, 1]


def test_single_outlier_does_not_make_column_constant():
    x = np.random.default_rng(0).normal(size=(500, 1))
    x[0] = 1e9
    _, inputs = FeatureEncoder.fit(x, "robust")
    assert inputs[1:].std(axis=0).max() > 0.3


def test_small_differences_between_large_numbers_are_preserved():
    _, inputs = FeatureEncoder.fit(1e15 + np.arange(4.0)[:, None], "robust")
    assert np.diff(inputs[:, 0]) == pytest.approx(1 / np.arange(4).std())


def test_constant_training_column_is_dropped():
    encoder, _ = FeatureEncoder.fit(np.array([[0.0, 7], [1, 7]]), "min-max")
    assert encoder.transform(np.array([[0.25, 1e6], [1e99, 7]])).tolist() == [[0.25], [1]]


def test_sparse_matrix_stays_sparse_and_bounded():
    x = sparse.random_array((300, 5000), density=0.002, rng=0, format="csr")
    encoder, inputs = FeatureEncoder.fit(x, "robust")
    assert inputs.nnz == x.nnz
    assert inputs.max() <= 4
    np.testing.assert_array_equal(to_dense(encoder.transform(x.toarray())), inputs.toarray())


def test_high_cardinality_category_is_encoded_sparsely():
    zip_codes = np.random.default_rng(0).integers(0, 1000, 10_000).astype(str)
    _, inputs = FeatureEncoder.fit(pd.DataFrame({"zip": zip_codes, "age": np.arange(10_000)}), "robust")
    assert inputs.shape[1] > 900
    assert inputs.nnz <= 2 * 10_000


@pytest.mark.parametrize(
    ("x", "expected_names"),
    [
        (np.eye(3), "bend center fill gaps keep learnt_gaps range scale tails"),
        (pd.DataFrame({"city": ["Oslo", "Lima"]}), "bend blend center fill gaps keep learnt_gaps range scale tails"),
        (sparse.csr_array(np.eye(3)), "fill keep learnt_gaps range scale"),
    ],
    ids=["array", "table", "sparse"],
)
def test_encoder_is_restored_from_its_stored_arrays(x, expected_names):
    encoder, inputs = FeatureEncoder.fit(x, "robust")
    arrays = encoder.to_arrays()
    assert sorted(arrays) == expected_names.split()
    restored = FeatureEncoder.from_arrays(encoder.columns, encoder.row_shape, arrays)
    np.testing.assert_array_equal(restored.transform(x), inputs)


def test_sparse_encoder_of_format_1_clips_at_32_and_fills_with_zero():
    encoder = FeatureEncoder.from_arrays(None, (2,), {"keep": np.arange(2), "scale": np.full(2, 2.0)})
    assert encoder.transform(sparse.csr_array([[4.0, np.nan], [1000, -1000]])).tolist() == [[2, 0], [32, -32]]

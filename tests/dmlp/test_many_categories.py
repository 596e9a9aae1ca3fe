"""A column with hundreds of categories, in both modes and at either party."""

import numpy as np
import pandas as pd
import pytest

from flower_base.evaluation.metrics import compute_auc
from flower_base.node.identity import create_seeded_identity
from flower_dmlp import DmlpClassifier
from flower_dmlp.node.encrypted.feature_extractor import FeatureExtractor
from flower_dmlp.preprocessing.table_encoding import fit_column_encodings

CATEGORY_COUNT = 500
ROW_COUNT = 3000
RNG = np.random.default_rng(0)
CODES = RNG.integers(CATEGORY_COUNT, size=2 * ROW_COUNT)
TABLE = pd.DataFrame(RNG.normal(size=(len(CODES), 2)), columns=["a", "b"]).assign(
    merchant=[f"m{code}" for code in CODES]
)
Y = TABLE["a"] + TABLE["b"] + RNG.normal(0, 2.5, CATEGORY_COUNT)[CODES] + RNG.logistic(size=len(CODES)) > 0


@pytest.mark.parametrize("label_holder", ["bank", "shop"])
def test_encrypted_mode_learns_every_category(label_holder):
    model = DmlpClassifier(groups={"bank": ["a"], "shop": ["b", "merchant"]}, label_holder=label_holder, max_rounds=2)
    probabilities = model.fit(TABLE[:ROW_COUNT], Y[:ROW_COUNT]).predict_proba(TABLE[ROW_COUNT:])
    auc = compute_auc(Y[ROW_COUNT:].to_numpy(), probabilities[:, 1])
    assert auc > 0.84
    assert model.contributions_[label_holder].score == pytest.approx(auc, abs=0.04)


def test_features_with_categories_are_white():
    x = TABLE[:ROW_COUNT].assign(region=(CODES[:ROW_COUNT] // 3).astype(str))  # It is collinear with the merchant.
    extractor = FeatureExtractor.fit(create_seeded_identity("shop", 0, 1), x, "bank", None)
    stored = FeatureExtractor.from_record(extractor.to_record(), None)
    features = np.vstack([batch for _, _, batch in stored.iter_batches(x)])
    assert features.shape[1] > CATEGORY_COUNT
    np.testing.assert_allclose(features.T @ features / ROW_COUNT, np.eye(features.shape[1]), atol=1e-3)


def test_every_repeated_code_is_a_category():
    codes = [f"m{code}" for code in [*range(5000), *range(9000)]]
    (encoding,) = fit_column_encodings(pd.DataFrame({"merchant": codes}))
    assert not encoding.is_tokenized
    assert len(encoding.terms) == 5000

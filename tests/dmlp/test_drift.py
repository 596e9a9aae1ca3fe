"""Broken exports in a prediction and in a service, in both modes."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from flower_base.errors import UserError
from flower_base.node.identity import create_seeded_identity
from flower_base.server.session import Session
from flower_base.transport.local import LocalTransport
from flower_dmlp.config import DmlpConfig
from flower_dmlp.inference.service import create_empty_rows, create_service_spec
from flower_dmlp.node.encrypted.feature_extractor import FeatureExtractor
from flower_dmlp.owner import Owner
from flower_dmlp.rows import Rows
from tests.dmlp.federation import make_node, predict_rows, train_model


def make_customers(row_count, first_id):
    rng = np.random.default_rng(first_id)
    ids = [f"{first_id + 7 * row:06d}" for row in range(row_count)]
    columns = {"income": rng.lognormal(8, 0.4, row_count), "spend": rng.gamma(4, 50, row_count)}
    table = pd.DataFrame(columns | dict(zip("ab", rng.normal(size=(2, row_count)), strict=True)), ids)
    return table, (table["a"] + table["spend"] / 100 + rng.normal(size=row_count) > 2).astype(int)


TRAINING_TABLE, LABELS = make_customers(300, first_id=1)
TABLE, _ = make_customers(100, first_id=5000)
BANK, SHOP = TABLE[["income"]], TABLE[["spend", "a", "b"]]
REQUEST_ROWS = BANK.reset_index(names="id").to_dict("records")


class Federation:
    def __init__(self, mode):
        peers = ["shop"] if mode == "gossip" else []
        bank_data = Rows(TRAINING_TABLE[BANK.columns], LABELS, TRAINING_TABLE.index)
        shop_data = Rows(TRAINING_TABLE[SHOP.columns], None, TRAINING_TABLE.index)
        self.nodes = [
            make_node("bank", bank_data, share_labels_with=peers, share_predictions=True),
            make_node("shop", shop_data, accept_labels_from=["bank"]),
        ]
        self.bank, self.shop = (runtime.node for runtime in self.nodes)
        self.training = train_model(self.nodes, DmlpConfig(max_rounds=10 if peers else 2))

    def predict(self, bank=BANK, shop=SHOP, **options):
        self.bank._load_prediction_data = lambda schema: Rows(bank, None, bank.index)
        self.shop._load_prediction_data = lambda schema: Rows(shop, None, shop.index)
        return predict_rows(self.training, self.nodes, **options)

    def open_service(self, shop=SHOP):
        self.bank._load_prediction_data = create_empty_rows
        self.shop._load_prediction_data = lambda schema: Rows(shop, None, shop.index)
        spec = create_service_spec(self.training, self.bank, ["id"])
        self.session = Session(spec, LocalTransport(self.nodes), join_timeout=0)
        self.model = self.session.run()

    def score(self, *rows):
        job = self.model.score_requests([self.model.parse_rows(list(rows))], False, len(rows) >= 12, ())
        return self.session.run_next_job(job)


@pytest.fixture(scope="module", params=["encrypted", "gossip"])
def federation(request):
    return Federation(request.param)


@pytest.fixture
def set_policy(monkeypatch):
    return lambda node, **options: monkeypatch.setattr(node, "owner", replace(node.owner, **options))


def drop_leading_zeros(table):
    return table.rename(index=lambda id_: id_.lstrip("0"))


class TestValues:
    @pytest.mark.parametrize(
        ("shop", "names"),
        [
            (SHOP.eval("spend = 100 * spend"), "'spend'"),
            (SHOP.assign(a=0.0), "'a'"),
            (SHOP.rename(columns={"a": "spend", "spend": "a"}), "'spend', 'a'"),
        ],
        ids=["cents", "zeros", "swapped"],
    )
    def test_error_names_the_party_and_only_its_log_names_the_columns(self, federation, shop, names, caplog):
        with pytest.raises(UserError, match=r"shop: In \d of its columns.*--allow-drift") as error:
            federation.predict(shop=shop)
        assert names not in str(error.value)
        assert f"They are: {names}." in caplog.text

    def test_label_holder_is_tested(self, federation):
        with pytest.raises(UserError, match="bank: In 1 of its columns"):
            federation.predict(bank=BANK / 100)

    def test_inflation_passes(self, federation):
        assert set(federation.predict(BANK * 1.1, SHOP * 1.1).status) == {"ok"}

    def test_only_the_columns_owner_can_allow_drift(self, federation, set_policy):
        set_policy(federation.bank, allow_drift=True)
        with pytest.raises(UserError, match="shop: In 1 of its columns"):
            federation.predict(shop=SHOP.assign(a=0.0))
        set_policy(federation.shop, allow_drift=True)
        assert set(federation.predict(shop=SHOP.assign(a=0.0)).status) == {"ok"}

    def test_rows_of_one_id_count_once(self, federation):
        assert set(federation.predict(bank=BANK.iloc[[0] * 40]).status) == {"ok"}


@pytest.mark.parametrize(
    ("change", "names"),
    [
        (lambda table: table.assign(is_member="No"), "'is_member'"),
        (lambda table: table.assign(since=pd.Timestamp(0)), "'since'"),
        (
            lambda table: table.rename(columns={"is_member": "is_late", "is_late": "is_member"}),
            "'is_member', 'is_late'",
        ),
        (lambda table: table.assign(since=table["since"] + pd.Timedelta(days=2000), month="May"), None),
    ],
    ids=["default", "epoch", "swapped", "later"],
)
def test_categories_and_dates(change, names):
    rng = np.random.default_rng(0)
    rates = {"is_member": 0.7, "is_late": 0.1}
    table = pd.DataFrame({name: np.where(rng.random(200) < rate, "yes", "no") for name, rate in rates.items()})
    table["month"] = rng.choice(["April", "May"], 200)
    table["since"] = pd.date_range("2020-01-01", periods=200, tz="UTC").where(table.index > 5)
    extractor = FeatureExtractor.fit(create_seeded_identity("shop", 0, 0), table, "bank", None)
    if not names:
        assert extractor.find_readable_rows(Rows(change(table)), Owner()).all()
        return
    with pytest.raises(UserError, match="--allow-drift") as error:
        extractor.find_readable_rows(Rows(change(table)), Owner())
    assert str(error.value.__cause__) == f"They are: {names}."


class TestIds:
    @pytest.mark.parametrize("ids", [None, list(BANK.index)], ids=["listed", "named"])
    def test_lost_rows_stop_the_prediction(self, federation, ids):
        with pytest.raises(UserError, match="shop has 20% of the ids to predict, against 100% in training"):
            federation.predict(shop=SHOP[::5], ids=ids)

    def test_some_unknown_ids_pass(self, federation):
        assert list(federation.predict(shop=SHOP[40:]).status).count("ok") == 60

    def test_label_holder_can_allow_unknown_ids(self, federation, set_policy):
        set_policy(federation.bank, allow_drift=True)
        assert list(federation.predict(shop=SHOP[::5]).status).count("ok") == 20

    @pytest.mark.parametrize("federation", ["encrypted"], indirect=True)
    def test_separate_coordinator_does_not_learn_of_lost_rows(self, federation, set_policy, tmp_path):
        set_policy(federation.bank, share_predictions=False, out=tmp_path / "scores.csv")
        assert federation.predict(shop=SHOP[::5]).kept_by == "bank"
        scores = pd.read_csv(tmp_path / "scores.csv").groupby("status")["prediction"].count()
        assert scores.to_dict() == {"ok": 20, "missing at shop; too few ids match": 0}

    @pytest.mark.parametrize(("name", "table"), [("bank", BANK), ("shop", SHOP)])
    def test_lost_leading_zeros_stop_the_prediction(self, federation, name, table):
        with pytest.raises(UserError, match=f"{name}: Its ids had leading zeros"):
            federation.predict(**{name: drop_leading_zeros(table)})


class TestService:
    def test_party_without_leading_zeros_does_not_open_the_model(self, federation):
        with pytest.raises(UserError, match="shop: Its ids had leading zeros"):
            federation.open_service(drop_leading_zeros(SHOP))

    @pytest.mark.parametrize("id_", [5000, 5000.0, "5000", 123456])
    def test_id_without_leading_zeros_is_refused(self, federation, id_):
        federation.open_service()
        with pytest.raises(UserError, match=r"Row 2: 'id' is .*leading zeros"):
            federation.score(REQUEST_ROWS[1], REQUEST_ROWS[0] | {"id": id_})

    def test_lost_rows_make_it_unhealthy_until_the_file_is_restored(self, federation):
        federation.open_service(SHOP[::5])
        results = [federation.score(row) for row in REQUEST_ROWS[:36]]
        assert "shop has 22% of the ids" in federation.model.health_problem
        assert [result["status"][0] for result in results[-2:]] == ["missing at shop; too few ids match", "ok"]
        assert results[-2]["prediction"][0] is None
        federation.open_service()
        assert set(federation.score(*REQUEST_ROWS)["status"]) == {"ok"}
        assert not federation.model.health_problem

    def test_small_requests_in_cents_are_refused_and_others_are_not(self, federation):
        federation.open_service()
        with pytest.raises(UserError, match=r"--allow-drift.* They are: 'income'"):
            list(map(federation.score, (row | {"income": 100 * row["income"]} for row in REQUEST_ROWS[:5])))
        assert federation.score(REQUEST_ROWS[5])["status"][0] == "ok"

    def test_repeated_request_is_no_evidence(self, federation):
        federation.open_service()
        for _ in range(15):
            status = federation.score({"id": "999999", "income": 0})["status"][0]
        assert status in ("without shop", "missing at shop")
        assert not federation.model.health_problem

    def test_corrected_column_names_give_new_scores(self, federation):
        federation.open_service(SHOP.rename(columns={"a": "b", "b": "a"}))
        swapped = federation.score(*REQUEST_ROWS)["p_1"]
        federation.open_service()
        corrected = federation.score(*REQUEST_ROWS)["p_1"]
        assert np.abs(corrected - swapped).mean() > 0.05
        assert corrected == pytest.approx(federation.predict().values[:, 1], abs=1e-6)

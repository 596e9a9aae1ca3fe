"""The querier of the encrypted mode. Its local node is the label holder, which knows each party's scores."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from flower_base.evaluation.result import Ablation, EvaluationResult
from flower_base.protocol.workflow import Job
from flower_dmlp.inference.evaluation import create_evaluation_result
from flower_dmlp.match_rate import MatchRateMonitor
from flower_dmlp.node.dispatcher import DmlpNode
from flower_dmlp.node.encrypted.label_holder.prediction_handler import LabelHolderPredictionHandler
from flower_dmlp.node.encrypted.label_holder.service_handler import LabelHolderServiceHandler
from flower_dmlp.prediction import Prediction
from flower_dmlp.rows import Rows
from flower_dmlp.server.encrypted_relay import EncryptedPredictor


@dataclass
class EncryptedQuerier(EncryptedPredictor):
    """Implements `Querier`."""

    node: DmlpNode | None = None

    def predict_with_attributions(self, ids: list[str] | None, *, balanced: bool) -> Job[Prediction]:
        """Predict, and have the label holder explain the scores that it has decrypted."""
        yield from self.predict(ids)
        return self._get_handler(LabelHolderPredictionHandler).create_prediction(explain=True, balanced=balanced)

    def evaluate(self, data: Rows) -> Job[EvaluationResult]:
        """Evaluate the model, and compare the label holder alone, with each passive party, and with all of them."""
        prediction = yield from self.predict(None)
        scored_rows = self._get_handler(LabelHolderPredictionHandler).scored_rows
        label_holder = self.training.leader
        masks = scored_rows.membership | {label_holder: scored_rows.readable_mask}
        membership = np.column_stack([masks.get(name, np.zeros(len(data), bool)) for name in self.training.nodes])
        passive_parties = tuple(scored_rows.membership)
        subsets = dict.fromkeys([(), *((name,) for name in passive_parties), passive_parties])
        ablations = (Ablation([label_holder, *subset], scored_rows.predict_values(subset)) for subset in subsets)
        return create_evaluation_result(self.training, data, np.arange(len(data)), prediction, membership, ablations)

    def open_service(self) -> Job[LabelHolderServiceHandler]:
        """Run a prediction of no rows, in which the label holder caches the passive parties' masked scores."""
        yield from self.predict(None)
        return self._get_handler(LabelHolderServiceHandler)

    def score_rows(
        self, ids: list[str], x: pd.DataFrame, is_readable: np.ndarray, *, explain: bool, balanced: bool
    ) -> Job[Prediction]:
        """Look up the keys to the cached scores of `ids`, and add the label holder's own scores."""
        handler = self._get_handler(LabelHolderServiceHandler)
        handler.set_lookup_ids(ids)
        yield from self.run_lookup()
        scored_rows = handler.create_scored_rows(x, is_readable)
        handler.match_monitor.add_batch(ids, scored_rows.membership)
        return scored_rows.create_prediction(ids, explain=explain, balanced=balanced)

    @property
    def match_monitor(self) -> MatchRateMonitor:
        """The label holder's monitor, which has tested the latest call of `score_rows`."""
        return self._get_handler(LabelHolderServiceHandler).match_monitor

    def _get_handler[H: LabelHolderPredictionHandler](self, handler_type: type[H]) -> H:
        assert self.node
        return self.node.get_handler(handler_type)

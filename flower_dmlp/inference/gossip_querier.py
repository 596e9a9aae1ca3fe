"""The querier of a gossip model. It requests no sums beyond those that the nodes' policies allow."""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from flower_base.errors import UserError
from flower_base.evaluation.result import Ablation, EvaluationResult
from flower_base.protocol.workflow import Job, Round
from flower_dmlp import messages as m
from flower_dmlp.inference.evaluation import create_evaluation_result
from flower_dmlp.node.dispatcher import DmlpNode
from flower_dmlp.node.explanation import explain_predictions
from flower_dmlp.node.gossip.local_baseline import predict_local_baseline
from flower_dmlp.node.gossip.prediction_handler import GossipPredictionHandler
from flower_dmlp.prediction import PREDICTION_FAILED, Prediction
from flower_dmlp.rows import Rows, group_rows_by_id
from flower_dmlp.server.gossip_prediction import GossipPredictor, GossipResult, QueryRows


@dataclass
class GossipQuerier(GossipPredictor):
    """The `Querier` of gossip: a predictor that also explains, evaluates and serves. `node` is the local party."""

    node: DmlpNode | None = None

    @property
    def _name(self) -> str:
        assert self.node
        return self.node.identity.name

    @property
    def _handler(self) -> GossipPredictionHandler:
        assert self.node
        return self.node.get_handler(GossipPredictionHandler)

    @property
    def _present_peers(self) -> list[str]:
        return [name for name in self.present_nodes if name != self._name]

    def predict_with_attributions(self, ids: list[str] | None, *, balanced: bool) -> Job[Prediction]:
        """Predict, and explain the rows that the local node has."""
        result = yield from self.open_and_predict(ids)
        indices = self._handler.get_row_indices(result.rows.ids or (), result.rows.occurrences.tolist())
        return (yield from self._add_attributions(result, self._handler.data.take_features(indices), balanced))

    def _add_attributions(self, result: GossipResult, x: pd.DataFrame, balanced: bool) -> Job[Prediction]:
        """Return the prediction of `result` with attributions, given the local features `x` of its rows."""
        if not self.training.mean_outputs:
            raise UserError(
                "Explanations need the nodes' mean outputs, which this store lacks. Train again, or copy "
                "`model.safetensors` from the coordinator's store into it."
            )
        model = self._handler.model
        local_index = self.training.nodes.index(self._name)
        is_scored = np.isfinite(result.output_sums[:, :1])
        is_explainable = result.rows.membership[:, [local_index]] & is_scored
        membership = result.rows.membership & is_explainable
        mean_output_sum = self.impute_outputs(present=[])

        def compute_local_deviation(x: pd.DataFrame) -> np.ndarray:
            return np.asarray(model.compute_outputs(x) - self.training.mean_outputs[self._name])

        total_peer_deviation = result.output_sums - mean_output_sum - compute_local_deviation(x)
        peer_deviations = yield from self._split_peer_deviation(total_peer_deviation, result, membership)

        def predict_coalitions(indices: np.ndarray, x: pd.DataFrame, includes_peer: np.ndarray) -> np.ndarray:
            peer_sum = sum(
                deviation[indices] * is_included[:, None]
                for deviation, is_included in zip(peer_deviations.values(), includes_peer.T, strict=True)
            )
            return self.compute_values(mean_output_sum + compute_local_deviation(x) + peer_sum, membership[indices])

        def predict_complete(x: pd.DataFrame) -> np.ndarray:
            all_present = np.ones((len(x), len(self.training.nodes)), bool)
            return self.compute_values(mean_output_sum + compute_local_deviation(x), all_present)

        prediction = result.prediction
        values = np.where(is_explainable if prediction.classes else is_explainable[:, 0], prediction.values, np.nan)
        explainable = replace(prediction, values=values)
        attributions = explain_predictions(
            self._name,
            model.encoder,
            x,
            {peer: deviation.any(axis=1) for peer, deviation in peer_deviations.items()},
            explainable,
            balanced,
            predict_coalitions,
            predict_complete,
        )
        return replace(prediction, attributions=attributions)

    def _split_peer_deviation(
        self, total_deviation: np.ndarray, result: GossipResult, membership: np.ndarray
    ) -> Job[dict[str, np.ndarray]]:
        """Return each peer's outputs minus their training mean, computed by leave-one-out secure sums.

        If a node does not allow those sums, return `total_deviation` under the peers' joined names.
        """
        peers = [name for name in self.training.nodes if name != self._name]
        if not self.allows_pairwise_sums:
            return {"+".join(peers): total_deviation}
        has_several_peers = membership.sum(axis=1, keepdims=True) > 2
        deviations = {}
        for peer in peers:
            is_peer = np.array(self.training.nodes) == peer
            has_row = membership[:, is_peer]
            without_peer = membership & ~is_peer & has_several_peers & has_row
            sums_without_peer = yield from self.sum_outputs(replace(result.rows, membership=without_peer))
            deviation = np.where(has_several_peers, result.output_sums - sums_without_peer, total_deviation)
            deviations[peer] = np.where(has_row, deviation, 0)
        return deviations

    def evaluate(self, data: Rows) -> Job[EvaluationResult]:
        """Evaluate the model, and compare it with the local baseline if the local node has one."""
        training = self.training
        is_leader = self.node is not None and self._name == training.leader
        result = yield from self.open_and_predict(None if is_leader else data.unique_ids)
        indices = self._find_labeled_rows(result.rows, data)
        baseline = None
        if self.node:
            store = self.node.identity.store
            x = data.take_features(indices)
            baseline = predict_local_baseline(store, training.model_id, training.config, training.n_classes, x)

        ablations = []
        notes = []
        if baseline is None:
            notes.append(f"Gains need --name {training.leader}, and a model from `flower-dmlp train`.")
        else:
            peers = self._present_peers
            ablations.append(Ablation([self._name], baseline))
            if len(peers) > 1 and self.allows_pairwise_sums:
                for peer in peers:
                    ablation = yield from self._predict_with_peer(result.rows, peer, baseline)
                    ablations.append(ablation)
            elif len(peers) > 1:
                notes.append("Each peer's own gain is shown only if all nodes run with --allow-missing.")
            ablations.append(Ablation([self._name, *peers], result.prediction.values))
        membership = result.rows.membership
        evaluation = create_evaluation_result(training, data, indices, result.prediction, membership, ablations)
        evaluation.notes += notes
        return evaluation

    def _find_labeled_rows(self, rows: QueryRows, data: Rows) -> np.ndarray:
        """Return the index in `data` of each of `rows`."""
        assert rows.ids is not None
        indices_by_id = group_rows_by_id(data.ids or ())
        for id_, row_count in Counter(rows.ids).items():
            label_count = len(indices_by_id.get(id_, ()))
            if row_count != label_count:
                raise UserError(
                    f"{self.leader} has {row_count} rows for the id {id_!r}, but --data has {label_count}. "
                    f"Evaluate on the prediction data of {self.leader}."
                )
        return np.array([indices_by_id[id_][n] for id_, n in zip(rows.ids, rows.occurrences, strict=True)])

    def _predict_with_peer(self, rows: QueryRows, peer: str, baseline: np.ndarray) -> Job[Ablation]:
        """Predict with only the local node and `peer`. Rows that either lacks get the `baseline` prediction."""
        pair = [self._name, peer]
        membership = rows.membership & np.isin(self.training.nodes, pair)
        has_both = membership.sum(axis=1) == len(pair)
        membership &= has_both[:, None]
        output_sums = yield from self.sum_outputs(replace(rows, membership=membership))
        yield from self.calibrate_subsets(membership)
        values = baseline.copy()
        values[has_both] = self.compute_values(output_sums, membership)[has_both]
        return Ablation(pair, values)

    def open_service(self) -> Job[GossipPredictionHandler]:
        """Open the model, with the local node as the leader."""
        yield from self.open_model([], preferred_leader=self._name)
        if self.leader != self._name:
            raise UserError(f"{self._name} cannot open its local model.")
        return self._handler

    def score_rows(
        self, ids: list[str], x: pd.DataFrame, is_readable: np.ndarray, *, explain: bool, balanced: bool
    ) -> Job[Prediction]:
        """Predict the rows of `x` that parsed without error (`is_readable`), with the peers that have their `ids`."""
        readable_indices = np.flatnonzero(is_readable).tolist()
        readable_x = x if is_readable.all() else x.iloc[readable_indices]
        self._handler.replace_rows(Rows(readable_x, ids=[ids[index] for index in readable_indices]))
        occurrences = np.zeros(len(ids), int)
        id_counts = Counter[str]()
        for index in readable_indices:
            occurrences[index] = id_counts[ids[index]]
            id_counts[ids[index]] += 1

        nodes = self.training.nodes
        replies = yield Round(dict.fromkeys(self._present_peers, m.FindIdsRequest(ids=ids)), m.FindIdsReply)
        membership = np.zeros((len(ids), len(nodes)), bool)
        membership[:, nodes.index(self._name)] = is_readable
        for name, reply in replies.require_all(PREDICTION_FAILED).items():
            membership[:, nodes.index(name)] = reply.membership
        result = yield from self.predict_rows(QueryRows(ids, occurrences, membership))
        if explain:
            return (yield from self._add_attributions(result, x, balanced))
        return result.prediction

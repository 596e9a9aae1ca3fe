"""DMLP on Flower's Message API: the strategy, and the handlers for a `ClientApp`."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path

from flwr.app import Context
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid

from flower_base.node.identity import NodeIdentity
from flower_base.storage.store import Store
from flower_base.transport.base_strategy import BaseStrategy, reject_unused_options
from flower_base.transport.client_app import RuntimeFactory, add_handlers, create_runtime_factory
from flower_base.transport.message_api_strategy import JobStrategy
from flower_dmlp.config import DmlpConfig
from flower_dmlp.messages import METHOD
from flower_dmlp.node.dispatcher import DmlpNode
from flower_dmlp.owner import Owner
from flower_dmlp.prediction import Prediction
from flower_dmlp.server.coordinator import Coordinator
from flower_dmlp.server.predictor import create_prediction_spec
from flower_dmlp.server.records import TrainingRecord, load_training_record

type Loader = Callable[[Context], object]
type OwnerSource = Owner | Callable[[Context], Owner]


@dataclass(eq=False, repr=False)
class BaseDmlpStrategy(BaseStrategy[TrainingRecord]):
    """The training options that the strategies of both Flower APIs share."""

    config: DmlpConfig | None = None
    nodes: int | Collection[str] = 2
    store: str | Path | None = None
    _: KW_ONLY
    resume: bool = False
    overwrite: bool = False
    alone: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.store is None:
            reject_unused_options("without `store`. Pass a directory", resume=self.resume, overwrite=self.overwrite)
        reject_unused_options(
            "in a strategy, since each node loads its own columns. Omit it from `config`",
            overlap_ratio=bool(self.config and self.config.overlap_ratio),
        )
        store = self._pinned_keys.store
        coordinator = Coordinator(
            self.config, self.nodes, store, resume=self.resume, overwrite=self.overwrite, alone=self.alone
        )
        self.job_spec = coordinator.create_job_spec()

    def _open_store(self) -> Store:
        return Store(self.store)


@dataclass(eq=False, repr=False)
class DmlpStrategy(BaseDmlpStrategy, JobStrategy[TrainingRecord]):
    """Vertical federated learning, for nodes that hold different columns of the same rows.

    If every node has the labels or may receive them, the nodes train by gossip, after "Consensus Based Multi-Layer
    Perceptrons for Edge Computing": in each round the strategy pairs them, and relays one encrypted vector each way.
    No weights or gradients are sent. Otherwise they train in the encrypted mode, and the labels stay with their holder.

    Parameters
    ----------
    config : DmlpConfig, optional
        The public settings. A resumed run keeps those that it began with.
    nodes : int or collection of str, default 2
        Wait for at least this many nodes, or for exactly these names.
    store : str or Path, optional
        The server's directory for the model's record, checkpoints and the nodes' keys. With a store, `predict` also
        works in a later run.
    resume : bool, default False
        Continue the store's unfinished run, to the result that it would have had.
    overwrite : bool, default False
        Make the new model the store's current one, once it is finished. The earlier model is kept.
    alone : bool, default False
        Also train a local baseline at a node with labels, to show what the other nodes add.
    listen : str, optional
        `HOST:PORT` on which to accept direct connections, which are much faster than Flower's messages. A node connects
        if its node config has a `server-address` that reaches this port. During the job its SuperNode serves no other
        run, and mods see only the first message.
    timeout : float, default 3600
        Seconds to wait for a reply.
    join_timeout : float, default 120
        Seconds to wait for nodes to connect or reconnect.
    trust : mapping of str to str, optional
        Nodes' public keys in hexadecimal, by name. They replace the keys that were pinned on first use.
    on_round : callable, optional
        Called as each round begins, with an object that has its `activity`, `progress` and `metrics`.
    on_result : callable, optional
        Called with `result` as soon as the job has finished.
    on_metrics : callable, optional
        Called with a round's number and a dict of its metrics, after each training round and after the evaluation.

    Attributes
    ----------
    result : TrainingRecord
        The model's id, nodes, history and contributions, once training has finished.

    Raises
    ------
    UserError
        If an option is invalid, or would have no effect.
    """

    def predict(
        self, grid: Grid, ids: Sequence[str] | None = None, allow_missing: bool = False, model: str | None = None
    ) -> Prediction:
        """Predict the rows that the nodes' `load_offer` returns.

        Parameters
        ----------
        grid : Grid
            The `ServerApp`'s connection to the nodes.
        ids : sequence of str, optional
            The ids to predict. By default, those of the node with the labels.
        allow_missing : bool, default False
            Predict without nodes that are absent or lack a row, where the other nodes allow it.
        model : str, optional
            The id of a stored model. By default, the model of this run, or else the store's current model.

        Returns
        -------
        Prediction

        Raises
        ------
        UserError
            If there is no such model, or a required node is absent or fails.
        """
        use_this_run = self.session and not model
        training = self.result if use_this_run else load_training_record(self._pinned_keys.store, model)
        return self._run_job(grid, create_prediction_spec(training, ids, allow_missing=allow_missing))

    def _describe_configuration(self) -> dict[str, object]:
        settings = self.config.model_dump(exclude_defaults=True) if self.config else None
        description = {"Settings": settings or "defaults", "Store": self.store or "in memory"}
        return description | super()._describe_configuration()


def register(
    app: ClientApp,
    load_data: Loader | None,
    load_offer: Loader | None = None,
    owner: OwnerSource | None = None,
    load_test: Loader | None = None,
) -> None:
    """Add DMLP's handlers to a `ClientApp`, beside any that it has.

    Parameters
    ----------
    app : ClientApp
        The app that runs at each node.
    load_data : callable or None
        Maps a node's `Context` to its training data: `(x, y)`, `(x, y, ids)`, `Rows`, a flwr-datasets partition, a
        torch `Dataset` or a `DataLoader`. `y` is None at a node without labels.
    load_offer : callable, optional
        Maps the `Context` to the rows for which the server may request predictions.
    owner : Owner or callable, optional
        The node's policy, or a function that maps the `Context` to it.
    load_test : callable, optional
        Like `load_data`, for rows that are predicted after training. The node with the labels scores them, and the
        server receives the result as Flower's evaluation metrics.
    """
    add_handlers(app, METHOD, create_dmlp_runtime_factory(load_data, load_offer, owner, load_test))


def create_dmlp_runtime_factory(
    load_data: Loader | None, load_offer: Loader | None, owner: OwnerSource | None, load_test: Loader | None
) -> RuntimeFactory:
    """Return a factory of DMLP nodes whose loaders receive Flower's context."""

    def create_node(context: Context, identity: NodeIdentity) -> DmlpNode:
        return DmlpNode(
            identity,
            (lambda: load_data(context)) if load_data else None,
            (lambda schema: load_offer(context)) if load_offer else None,
            owner(context) if callable(owner) else owner,
            (lambda: load_test(context)) if load_test else None,
        )

    return create_runtime_factory(METHOD, create_node)

"""DMLP on Flower's classic API, for apps with a `server_fn` and a `client_fn`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from flwr.app import Context
from flwr.client import Client

from flower_base.storage.store import Store
from flower_base.transport.classic_client import create_context_client
from flower_base.transport.classic_strategy import ClassicJobStrategy
from flower_dmlp.messages import METHOD
from flower_dmlp.prediction import Prediction
from flower_dmlp.server.predictor import create_prediction_spec
from flower_dmlp.server.records import TrainingRecord, load_training_record
from flower_dmlp.strategy import BaseDmlpStrategy, Loader, OwnerSource, create_dmlp_runtime_factory


@dataclass(eq=False, repr=False)
class DmlpClassicPredictor(ClassicJobStrategy[Prediction]):
    """A classic strategy that predicts with a stored model in one round, and passes the `Prediction` to `on_result`.

    Parameters
    ----------
    store : str or Path
        The server's store.
    ids, allow_missing, model
        As in `DmlpStrategy.predict`.
    **options
        `listen`, `timeout`, `join_timeout`, `trust` and the callbacks, as in `DmlpStrategy`.
    """

    store: str | Path
    ids: Sequence[str] | None = None
    allow_missing: bool = False
    model: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        training = load_training_record(self._pinned_keys.store, self.model)
        self.job_spec = create_prediction_spec(training, self.ids, allow_missing=self.allow_missing)

    def _open_store(self) -> Store:
        return Store(self.store)


@dataclass(eq=False, repr=False)
class DmlpClassicStrategy(BaseDmlpStrategy, ClassicJobStrategy[TrainingRecord]):
    """`DmlpStrategy` for Flower's classic API. It accepts the same parameters, and one more.

    Parameters
    ----------
    num_rounds : int, optional
        The round count of Flower's `ServerConfig`, at which training ends with the best model so far. By default the
        whole job runs in Flower's first round.

    Attributes
    ----------
    predictor : type
        `DmlpClassicPredictor`, the strategy for a later prediction.
    """

    predictor = DmlpClassicPredictor


def classic_client(
    context: Context,
    load_data: Loader | None,
    load_offer: Loader | None = None,
    owner: OwnerSource | None = None,
    fallback: Client | None = None,
    load_test: Loader | None = None,
) -> Client:
    """Create a DMLP node for Flower's classic API.

    Parameters
    ----------
    context : Context
        The argument of `client_fn`.
    load_data, load_offer, owner, load_test
        As in `register`.
    fallback : Client, optional
        The client that handles the instructions of other strategies.

    Returns
    -------
    Client
        The result for `client_fn`.
    """
    runtime_factory = create_dmlp_runtime_factory(load_data, load_offer, owner, load_test)
    return create_context_client(METHOD, runtime_factory, context, fallback)

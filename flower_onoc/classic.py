"""ON-OC on Flower's classic API, for apps with a `server_fn` and a `client_fn`."""

from dataclasses import dataclass

from flwr.app import Context
from flwr.client import Client

from flower_base.transport.classic_client import create_context_client
from flower_base.transport.classic_strategy import ClassicJobStrategy
from flower_onoc.inference.prediction import Prediction
from flower_onoc.messages import METHOD
from flower_onoc.strategy import BaseOnocStrategy, DataLoaderFn, OwnerSource, create_onoc_runtime_factory


@dataclass(eq=False, repr=False)
class OnocClassicStrategy(BaseOnocStrategy, ClassicJobStrategy[Prediction]):
    """`OnocStrategy` as a classic Flower strategy. It has the same parameters, and needs one round."""


def classic_client(
    context: Context,
    load_data: DataLoaderFn | None,
    owner: OwnerSource = None,
    fallback: Client | None = None,
    load_test: DataLoaderFn | None = None,
) -> Client:
    """Create an ON-OC node as a classic Flower client.

    Parameters
    ----------
    context : Context
        The argument of `client_fn`.
    load_data, owner, load_test
        As in `register`.
    fallback : Client, optional
        Receives the instructions of other strategies.

    Returns
    -------
    Client
        The client for `client_fn` to return.
    """
    return create_context_client(METHOD, create_onoc_runtime_factory(load_data, owner, load_test), context, fallback)

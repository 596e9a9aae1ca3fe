"""DMLP: vertical federated learning, in which each node trains a local model on its own columns."""

from typing import TYPE_CHECKING

import lazy_loader

if TYPE_CHECKING:
    from flower_dmlp.classic import DmlpClassicStrategy as DmlpClassicStrategy
    from flower_dmlp.classic import classic_client as classic_client
    from flower_dmlp.config import DmlpConfig as DmlpConfig
    from flower_dmlp.estimator import DmlpClassifier as DmlpClassifier
    from flower_dmlp.estimator import DmlpRegressor as DmlpRegressor
    from flower_dmlp.owner import Owner as Owner
    from flower_dmlp.rows import Rows as Rows
    from flower_dmlp.strategy import DmlpStrategy as DmlpStrategy
    from flower_dmlp.strategy import register as register

# Imported on first use, so that a server loads no torch and `--help` no NumPy.
__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__,
    submod_attrs={
        "classic": ["DmlpClassicStrategy", "classic_client"],
        "config": ["DmlpConfig"],
        "estimator": ["DmlpClassifier", "DmlpRegressor"],
        "owner": ["Owner"],
        "rows": ["Rows"],
        "strategy": ["DmlpStrategy", "register"],
    },
)

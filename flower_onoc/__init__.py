"""ON-OC (one node, one class): federated classification when the nodes hold different classes.

Each node fits a model of each of its classes. A probe (a query sample) is assigned to the class whose model has the
lowest reconstruction error.
"""

from typing import TYPE_CHECKING

import lazy_loader

if TYPE_CHECKING:
    from flower_onoc.classic import OnocClassicStrategy as OnocClassicStrategy
    from flower_onoc.classic import classic_client as classic_client
    from flower_onoc.config import OnocConfig as OnocConfig
    from flower_onoc.encoders.scattering import Scattering as Scattering
    from flower_onoc.estimator import OnocClassifier as OnocClassifier
    from flower_onoc.inference.prediction import Prediction as Prediction
    from flower_onoc.owner import Owner as Owner
    from flower_onoc.strategy import OnocStrategy as OnocStrategy
    from flower_onoc.strategy import register as register

# Lazy imports keep torch out of a server, and NumPy out of `--help`.
__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__,
    submodules=["distortions"],
    submod_attrs={
        "classic": ["OnocClassicStrategy", "classic_client"],
        "config": ["OnocConfig"],
        "encoders.scattering": ["Scattering"],
        "estimator": ["OnocClassifier"],
        "owner": ["Owner"],
        "inference.prediction": ["Prediction"],
        "strategy": ["OnocStrategy", "register"],
    },
)

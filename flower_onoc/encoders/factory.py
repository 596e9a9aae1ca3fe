"""Selects the encoder from the configuration and a node's options, and imports only that one."""

from pathlib import Path
from typing import Any

import numpy as np

from flower_base.errors import RemoteSafeError
from flower_onoc.config import OnocConfig
from flower_onoc.encoders.basic import (
    Encoder,
    FourierFeatureEncoder,
    FunctionEncoder,
    ReferenceEncoder,
    get_component_name,
)
from flower_onoc.limits import MIN_CLUSTER_SIZE
from flower_onoc.outliers import find_outlier_cells
from flower_onoc.owner import Owner, is_torch_module
from flower_onoc.samples import Table

_PRIVATE_FEATURE_COUNT = 768  # Each further feature adds noise to a private model. Stored models depend on this.


def select_encoder(
    config: OnocConfig, custom: Encoder | None, is_table: bool, device: str, *, is_private: bool = False
) -> Encoder:
    """Return the encoder for `config`. `custom` is the result of `create_custom_encoder`."""
    if config.decoder == "kernel":
        if not isinstance(custom, ReferenceEncoder):
            raise RemoteSafeError("`decoder=kernel` needs a public reference table. Set `reference`.")
        return FourierFeatureEncoder(custom)
    if custom:
        return custom
    if is_table:
        return FunctionEncoder(to_float_features)
    whitening = config.resolve_whitening(uses_scattering=True).whitening
    if whitening != "none":
        from flower_onoc.encoders.whitening import get_whitened_encoder

        return get_whitened_encoder(whitening, device, _PRIVATE_FEATURE_COUNT if is_private else None)
    from flower_onoc.encoders.images import get_scattering_encoder

    return get_scattering_encoder(config.image_size, config.scales, config.angles, config.colour, device)


def to_float_features(rows: Any) -> np.ndarray:
    """Encode a table whose columns already share one scale."""
    try:
        return np.asarray(rows, np.float32)
    except ValueError:
        raise RemoteSafeError(
            "With text columns, `decoder=subspace` needs a reference table. Set `reference`."
        ) from None


def create_custom_encoder(owner: Owner, stored: dict[str, str] | None) -> Encoder | None:
    """Create the encoder that `owner` names, if any, in the variant that the `stored` fingerprints identify."""
    stored_name = (stored or {}).get("encoder", "")
    if owner.reference is not None:
        return _create_reference_encoder(owner.reference, stored_name)
    if isinstance(owner.encoder, str | Path):
        from flower_onoc.encoders.pretrained import get_pretrained_encoder

        return get_pretrained_encoder(str(owner.encoder), owner.device, stored_name)
    # A model that is stored under the module's class name was fitted by calling it as a function, on NumPy arrays.
    if is_torch_module(owner.encoder) and stored_name != get_component_name(owner.encoder):
        from flower_onoc.encoders.torch_module import ModuleEncoder

        return ModuleEncoder(owner.encoder, owner.device)
    return None if owner.encoder is None else FunctionEncoder(owner.encoder)


def _create_reference_encoder(reference: Any, stored_name: str) -> Encoder:
    """Create the encoder of `reference` without its outlier cells. Removing any changes the encoder's name."""
    unfiltered = ReferenceEncoder(reference)
    if stored_name == unfiltered.name:
        return unfiltered  # Models of format 1 were fitted with every cell, and their encoder cannot be migrated.
    table = Table.from_array_like(unfiltered.reference)
    outlier_cells = find_outlier_cells(table.numbers, MIN_CLUSTER_SIZE)
    if not outlier_cells.any():
        return unfiltered
    import pandas as pd

    frame = pd.DataFrame(unfiltered.reference).infer_objects().rename(columns=str)
    numeric_columns = [name for name, column_type in table.columns.items() if column_type != "text"]
    for name, is_outlier in zip(numeric_columns, outlier_cells.T, strict=True):
        frame[name] = frame[name].mask(is_outlier)
    return ReferenceEncoder(frame)

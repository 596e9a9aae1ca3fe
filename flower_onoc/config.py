"""ON-OC's public settings. No setting names a path or code, or lowers a node's minimum cluster size."""

from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from flower_base.settings import Settings

FINE_DETAIL_FEATURES = 32  # The number of fine-detail values that end an unwhitened scattering feature vector.
WHITENED_SCATTERING = (28, 2, 8, "coarse")
"""The `image_size`, `scales`, `angles` and `colour` for which there is a whitening matrix."""
Whitening = Literal["auto", "none", "v1"]


class OnocConfig(Settings):
    """The settings that all nodes must share for their reconstruction errors to be comparable.

    Each field is a keyword argument, and is documented by its `description` and on the manual's settings page.
    The field names are also the keys under which the settings are stored with a model.
    """

    presets: ClassVar[dict[str, dict[str, Any]]] = {
        "paper": {"decoder": "convolutional", "centroids": 5, "colour": "none"}
    }

    preset: Literal["default", "paper"] = Field("default", description="A named set of default values.")
    seed: int = Field(0, ge=0, description="The public random seed. Each node combines it with a private seed.")
    decoder: Literal["auto", "subspace", "mixture", "kernel", "convolutional"] = Field(
        "auto",
        description="`auto` selects `subspace` for images and with a custom encoder or a reference table, and "
        "`mixture` for other tables. `kernel` requires a reference table, and supports encrypted probes. "
        "`convolutional` is the paper's decoder.",
    )
    centroids: int = Field(300, ge=1, le=2000, description="The maximum number of centroids per class, K.")
    image_size: int = Field(28, ge=8, le=256, description="The side of the square to which images are resized.")
    scales: int = Field(2, ge=1, le=5, description="The number of scales of the scattering transform, J.")
    angles: int = Field(8, ge=2, le=16, description="The number of angles of the scattering transform, L.")
    colour: Literal["none", "coarse", "full"] = Field(
        "coarse", description="Ignore colour, add a low-resolution colour map, or transform three colour planes."
    )
    whitening: Whitening = Field(
        "auto",
        description="The version of the public whitening of scattering features. `auto` selects that of the stored "
        "models, or else `v1`. With another image size, scales, angles or colour, it is `none`.",
    )
    rank: int = Field(100, ge=1, le=1000, description="Subspace decoder: the maximum number of dimensions.")
    augment: bool = Field(True, description="Subspace decoder: augment a small class with warped copies of its images.")
    balance: bool = Field(True, description="Subspace decoder or custom autoencoder: correct errors for class size.")
    kept_from: int = Field(
        80, ge=1, description="Paper: the zero-based index i* of the first channel that is kept besides channel 0."
    )
    distortion: Literal["l1", "threshold"] = Field("l1", description="Paper: the mean absolute error, or d_t.")
    threshold: float = Field(0.4, gt=0, le=1, description="Paper: the threshold t of d_t.")
    stop_loss: float = Field(0.065, ge=0, description="Paper: stop training once the loss is stable and this low.")
    max_epochs: int = Field(
        20, ge=1, le=10_000, description="The maximum number of epochs of the paper's decoder or a custom autoencoder."
    )

    @model_validator(mode="after")
    def _validate_scattering_settings(self) -> Self:
        if self.image_size < 2**self.scales:
            raise ValueError(
                f"image-size must be at least 2^scales = {2**self.scales}, but is {self.image_size}. "
                "Raise it, or lower scales."
            )
        channel_count = 1 + self.scales * self.angles * (2 + (self.scales - 1) * self.angles) // 2
        if self.decoder == "convolutional" and self.kept_from > channel_count:
            raise ValueError(
                f"kept-from is {self.kept_from}, but scales={self.scales} and angles={self.angles} give only "
                f"{channel_count} channels. Lower kept-from."
            )
        return self

    @property
    def supports_whitening(self) -> bool:
        """Whether there is a whitening matrix for these scattering settings."""
        settings = self.image_size, self.scales, self.angles, self.colour
        return settings == WHITENED_SCATTERING and self.decoder != "convolutional"

    def resolve_whitening(self, uses_scattering: bool, stored_whitening: Whitening = "auto") -> Self:
        """Return these settings with the whitening that applies, given that of any stored models."""
        whitening = self.whitening if uses_scattering and self.supports_whitening else "none"
        if whitening == "auto":
            whitening = "v1" if stored_whitening == "auto" else stored_whitening
        return self.model_copy(update={"whitening": whitening})

    def get_shared_settings(self) -> dict[str, str]:
        """Return the settings that must be equal at all nodes, as text. The seed may differ."""
        fields = set(OnocConfig.model_fields) - {"seed", "preset"}
        return {key: str(value) for key, value in self.model_dump(by_alias=True, include=fields).items()}

    def resolve_decoder(self, is_table: bool, has_custom_encoder: bool) -> str:
        """Return the name of the decoder, with `auto` resolved."""
        if self.decoder != "auto":
            return self.decoder
        return "mixture" if is_table and not has_custom_encoder else "subspace"

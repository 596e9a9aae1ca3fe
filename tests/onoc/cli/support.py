"""Input files and in-process commands for the tests of `flower-onoc`."""

import numpy as np
import pandas as pd
from PIL import Image

from flower_base.cli.options import SettingsOptions
from flower_onoc.cli.commands import fit_command
from flower_onoc.cli.options import OwnerOptions, TrainingDataOptions
from tests.onoc.federation import generate_blobs


def save_images(directory, images, prefix=""):
    """Save `images` in mixed sizes and colour modes, together with a file that is not an image."""
    directory.mkdir(exist_ok=True, parents=True)
    for index, pixels in enumerate(images):
        side = 24 + 8 * (index % 3)
        image = Image.fromarray(pixels).resize((side, side + 4), Image.Resampling.BICUBIC)
        image.convert("RGB" if index % 2 else "L").save(directory / f"{prefix}{index}.png")
    (directory / "notes.txt").write_text("Not an image.")


def create_blob_table(first_label, second_label):
    """Return 40 rows of each of two classes, with their labels in the column `kind`."""
    table = pd.DataFrame(np.vstack([generate_blobs(0), generate_blobs(1)]), columns=list("abcd"))
    return table.assign(kind=[first_label] * 40 + [second_label] * 40)


def fit_table(path, store_directory, *, label_column="kind", drop=None, settings=None, overwrite=False):
    """Run `flower-onoc fit` in this process."""
    data_options = TrainingDataOptions(label_column=label_column, drop=drop)
    fit_command(path, store_directory, data_options, SettingsOptions(assignments=settings), OwnerOptions(), overwrite)

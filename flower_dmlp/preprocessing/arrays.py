"""Array types that the encoders and the models share."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from pydantic import ConfigDict

from flower_base.storage.store import StoredSchema

# SciPy and pandas have no type stubs, so these two names can only document what is accepted.
type Matrix = Any  # A NumPy array or a SciPy CSR array, of shape (rows, columns).
type RawFeatures = Any  # A DataFrame, a sparse matrix, or an array with any number of dimensions.
type NamedArrays = dict[str, np.ndarray]


class StoredArrays(StoredSchema):
    """Base class of a group of stored arrays. Each field's alias is the array's name in the record."""

    model_config = ConfigDict(arbitrary_types_allowed=True)

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        """Select this class's arrays from a record's `arrays`, without copying them."""
        return cls.model_validate(arrays, by_name=False)

    def to_arrays(self) -> NamedArrays:
        """Return the arrays by their stored names, without copying them."""
        return self.model_dump(exclude_none=True)


def to_dense(x: Matrix) -> np.ndarray:
    return x if isinstance(x, np.ndarray) else x.toarray()

"""albumentations' Affine with a size for its result. This module imports that library."""

from __future__ import annotations

from typing import Any

import albumentations
import numpy as np


class SizedAffine(albumentations.Affine):  # type: ignore[misc]
    """A crop after a plain Affine would give the same, and waste most of the warp."""

    size: tuple[int, int]

    def get_params_dependent_on_data(self, params: dict[str, Any], data: dict[str, Any]) -> dict[str, Any]:
        drawn = super().get_params_dependent_on_data({**params, "shape": self.size}, data)
        to_the_middle = np.eye(3)
        to_the_middle[1::-1, 2] = np.subtract(self.size, params["shape"][:2]) // 2
        return {**drawn, **{key: drawn[key] @ to_the_middle for key in ("matrix", "bbox_matrix")}}

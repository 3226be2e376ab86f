"""What a batch's sizes must satisfy before any pixel moves."""

from __future__ import annotations

import numpy as np

from gpufeed.errors import DataError, UnreadableSamples
from gpufeed.primitives import Geometry
from gpufeed.primitives.base import all_equal
from gpufeed.transforms.arguments import MAX_OUTPUT_PIXELS


def require_equal_sizes(batch: Geometry) -> None:
    """Raise if the images of a batch differ in size, and so cannot be stacked."""
    if not all_equal(batch.sizes):
        other = int((batch.sizes != batch.sizes[0]).any(axis=1).argmax())
        first, second = (f"{batch.name(at)} gives {batch.widths[at]}×{batch.heights[at]}" for at in (0, other))
        raise DataError(
            f"The images of a batch differ in size: {first} and {second}. Add a step that fixes the size, such as "
            "`resize: {size: [224, 224]}`, `center_crop` or `random_resized_crop`."
        )


def require_same_size(image: Geometry, other: Geometry, image_scale: int = 1, other_scale: int = 1) -> None:
    """Raise for each sample whose mask or target has another size than its image.

    One of the two may have to be a multiple of the other: see `Column.scale`.
    """
    fix = "Save both at one size and orientation."
    if image_scale != other_scale:
        larger = "the image" if image_scale > 1 else "the target"
        fix = (
            f"In the other pairs, {larger} has exactly {image_scale * other_scale} times the sides. Crop or resize one."
        )
    reasons = {
        place: f"{other.name(place)} has {other.widths[place]}×{other.heights[place]} pixels, but its image "
        f"{image.name(place)} has {image.widths[place]}×{image.heights[place]}. {fix}"
        for place in np.flatnonzero((image.sizes * other_scale != other.sizes * image_scale).any(axis=1)).tolist()
    }
    if reasons:
        raise UnreadableSamples(reasons=reasons)


def require_sane_size(batch: Geometry) -> None:
    """Raise for each image that would arrive with too many pixels.

    `lower_all` refuses what grows too large. This is for what a raised `max_pixels` lets in, and no step shrinks.
    """
    reasons = {
        place: f"{batch.name(place)}: it would arrive with {batch.widths[place]}×{batch.heights[place]} pixels, "
        f"above the limit of {MAX_OUTPUT_PIXELS:,}. Add a resize or a crop."
        for place in np.flatnonzero(batch.heights * batch.widths > MAX_OUTPUT_PIXELS).tolist()
    }
    if reasons:
        raise UnreadableSamples(reasons=reasons)

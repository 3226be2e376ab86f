"""Detection batches as plain tensors: images padded to the largest, and targets to the most objects."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from gpufeed.backends.images import ImageBatch
from gpufeed.base.workspace import Workspace
from gpufeed.errors import ConfigError
from gpufeed.primitives import Convert
from gpufeed.primitives.spatial import whole_of


def padding_of(key: str) -> int:
    """What an entry of a target holds where there is no object."""
    return -1 if key == "labels" else 0


def padded_room(
    workspace: Workspace,
    count: int,
    size: np.ndarray,
    slots: np.ndarray,
    sizes: np.ndarray,
    channels: int,
    last: Convert,
) -> tuple[ImageBatch, ImageBatch]:
    """`count` images of one `size`, and in the top left corners of those at `slots`, room for images of `sizes`.

    All else is zero. They have the dtype and the layout that `last` gives.
    """
    whole = ImageBatch.empty(workspace, np.tile(size, (count, 1)), channels, last.dtype, last.channels_last)
    if len(slots) < count or (sizes != size).any():
        whole.buffers[0].zero_()
    return whole, whole.take(slots).cropped(whole_of(sizes))


def pixel_mask(sizes: torch.Tensor, height: int, width: int) -> torch.Tensor:
    """(N, H, W): True on the pixels of images of these `sizes`, and False on their padding."""
    rows, columns = (torch.arange(side, device=sizes.device) for side in (height, width))
    return (rows < sizes[:, :1])[:, :, None] & (columns < sizes[:, 1:])[:, None]


def stacked(parts: Sequence[torch.Tensor], padding: int = 0) -> torch.Tensor:
    """Tensors on the host as one, in which each is padded at the end of each axis."""
    shape = [max(sides) for sides in zip(*(part.shape for part in parts), strict=True)]
    whole = parts[0].new_full((len(parts), *shape), padding)
    for place, part in zip(whole, parts, strict=True):
        place[tuple(map(slice, part.shape))] = part
    return whole


def stacked_targets(targets: Sequence[Mapping[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
    """The targets of single samples as a padded batch has them."""
    if odd := sorted({key for target in targets for key in target.keys() ^ targets[0].keys()}):
        raise ConfigError(f"Only some samples of a padded batch have {odd[0]!r}. Ask all sources for it, or none.")
    return {key: stacked([target[key] for target in targets], padding_of(key)) for key in targets[0]}

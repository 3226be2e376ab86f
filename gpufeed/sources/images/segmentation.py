"""Images with a mask of class indices each."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any

from PIL import ImageColor
from pydantic import AfterValidator, Field
from pydantic.json_schema import SkipJsonSchema

from gpufeed.columns import Column, MaskFiles
from gpufeed.errors import ConfigError, DataError, warn
from gpufeed.io.locations import Location, PathOrUrl, StorageOptions, is_inside
from gpufeed.io.pictures import Decoding
from gpufeed.io.remote_files import files_at
from gpufeed.sources import faults
from gpufeed.sources.base import ImageSource, Split
from gpufeed.sources.images.mask_decoding import MaskDecoder
from gpufeed.sources.listing.pairing import ByStem, find_files, note_unused, stem
from gpufeed.sources.listing.scan import is_image
from gpufeed.sources.samples import Samples
from gpufeed.sources.splitting.leaks import by_numbered_names

Level = Annotated[int, Field(ge=0, le=255)]


def _as_rgb(color: Any) -> Any:
    if isinstance(color, str):
        return ImageColor.getrgb(color)[:3]
    return (color,) * 3 if isinstance(color, int) else color


Color = Annotated[tuple[Level, Level, Level] | Level | str, AfterValidator(_as_rgb)]


@dataclass(frozen=True)
class Segmentation(ImageSource):
    """Images, each with the mask of class indices that has the same stem.

    Without `colors`, a mask's values are the class indices. It may be grey (1, 8, 16 or 32 bits), have a palette, or be
    RGB with three equal channels. With a `suffix`, images and masks may share one folder. An image without a mask, and
    a mask of another size than its image, are errors. JPEG masks, and masks without an image, get a warning.

    Args:
        root: The folder of images. In Python also a list of files.
        masks: The folder of masks. In Python also a list of files, paired with `root` by position.
        suffix: What a mask's stem adds to its image's, such as `_mask`.
        classes: The class names by index. With them, any other value in a mask is an error.
        colors: Each class's colour: `[r, g, b]`, a grey level, `#rrggbb` or a CSS name.
        ignore_index: What padded areas hold, in place of 0.
        ignore_colors: Colours that become `ignore_index`.
        mode: `rgb`, or `gray` to decode to one channel.
        exif: Whether to apply the EXIF orientation.
        max_pixels: The most pixels that an image may have.
        draft: Whether a large JPEG may be decoded at a reduced scale that keeps twice the size of its result.
        storage_options: What fsspec needs for URLs, such as an endpoint or credentials.
    """

    root: PathOrUrl | SkipJsonSchema[list[Any]]
    masks: PathOrUrl | SkipJsonSchema[list[Any]]
    _: KW_ONLY
    suffix: str = ""
    classes: tuple[str, ...] = ()
    colors: tuple[Color, ...] = ()
    ignore_index: Annotated[int, Field(ge=-(2**15), lt=2**16)] | None = None
    ignore_colors: tuple[Color, ...] = ()
    storage_options: StorageOptions = None
    path_keys = ("root", "masks")

    def _check(self) -> None:
        if isinstance(self.masks, list) and (isinstance(self.root, Location) or len(self.root) != len(self.masks)):
            raise ConfigError("A list of `masks` needs a list of images of the same length as `root`.", key="masks")
        if self.classes and self.colors and len(self.classes) != len(self.colors):
            raise ConfigError(
                f"There are {len(self.classes)} `classes` but {len(self.colors)} `colors`. Give one colour a class.",
                key="colors",
            )
        if self.ignore_colors and (not self.colors or self.ignore_index is None):
            raise ConfigError("`ignore_colors` needs `colors` and an `ignore_index`. Add them.", key="ignore_colors")
        colors = self.colors + self.ignore_colors
        if len(set(colors)) < len(colors):
            twice = next(color for color in colors if colors.count(color) > 1)
            raise ConfigError(f"The colour {twice} is listed twice. Give each class its own.", key="colors")

    def _open(self, fitted: Mapping[str, Any] | None, split: Split) -> Samples:
        root, images = find_files(self.root, "root", is_image, "images")
        folder, masks = find_files(self.masks, "masks", is_image, "masks")
        notes = []
        if isinstance(self.masks, Location):
            images, paired = self._pair(root, images, folder, masks)
            if isinstance(self.root, Location):
                others = [name for name in masks if stem(name).endswith(self.suffix)]
                inside = root != folder and is_inside(root, folder)
                others = [name for name in others if not (inside and is_inside(folder / name, root))]
                notes += note_unused(folder, others, paired, "masks")
            masks = paired
        if lossy := [name for name in masks if name.lower().endswith((".jpg", ".jpeg"))]:
            notes.append(
                f"{len(lossy):,} masks, such as {folder / lossy[0]}, are JPEGs, whose compression invents values near "
                "edges. Save masks as PNG."
            )
            warn(notes[-1])
        index_of: dict[Any, int] = {color: index for index, color in enumerate(self.colors)}
        index_of.update(dict.fromkeys(self.ignore_colors, self.ignore_index or 0))
        decoding = Decoding("gray", self.exif, self.max_pixels)
        decode = MaskDecoder(decoding, index_of, len(self.classes), self.ignore_index)
        columns: dict[str, Column] = {
            "image": self._column(files_at(images, root)),
            "mask": MaskFiles(files_at(masks, folder), decode, self.ignore_index or 0, decoding),
        }
        classes = list(self.classes or (fitted or {}).get("classes") or range(len(self.colors)))
        split = by_numbered_names(split, images) if isinstance(self.root, Location) else split
        return Samples(
            columns,
            ("image", "mask"),
            len(images),
            split(len(images), None),
            tuple(classes),
            fitted={"classes": classes} if classes else {},
            notes=tuple(notes),
        )

    def _pair(
        self, root: Location, images: list[str], folder: Location, masks: list[str]
    ) -> tuple[list[str], list[str]]:
        """The images that are not masks themselves, and each one's mask."""
        if isinstance(self.root, Location) and root == folder:
            if not self.suffix:
                raise ConfigError(
                    f"Images and masks are both in {root}. Tell them apart with the masks' `suffix`, such as _mask.",
                    key="masks",
                )
            images = [name for name in images if not stem(name).endswith(self.suffix)]
        elif isinstance(self.root, Location) and is_inside(folder, root):
            images = [name for name in images if not is_inside(root / name, folder)]
        elif isinstance(self.root, Location) and is_inside(root, folder):
            masks = [name for name in masks if not is_inside(folder / name, root)]
        if not images:
            raise DataError(f"{root} holds masks but no images. Give the images' folder as `root`.", key="root")
        wanted = [stem(name) + self.suffix for name in images]
        index = ByStem(folder, masks, wanted)
        paired = [index.find(name, root / image) for name, image in zip(wanted, images, strict=True)]
        bare = [image for image, mask in zip(images, paired, strict=True) if mask is None]

        def lacking(image: str, fix: str = "Add its mask, or remove the image.") -> str:
            name = os.path.basename(stem(image)) + self.suffix
            return f"{root / image}: it has no mask, as nothing in {folder} has the stem {name!r}. {fix}"

        in_all = f" In all, {len(bare):,} images have none." if len(bare) > 1 else ""
        if len(bare) == len(images):
            start, message = os.path.basename(stem(bare[0])), lacking(bare[0])
            if longer := [name for name in (os.path.basename(stem(mask)) for mask in masks) if name.startswith(start)]:
                fix = f"There is one called {longer[0]}: to pair them, set `suffix: {longer[0][len(start) :]!r}`."
                message = lacking(bare[0], fix)
            raise DataError(message + in_all)
        faults.report("mask", map(lacking, bare), in_all)
        return [image for image, mask in zip(images, paired, strict=True) if mask], [mask for mask in paired if mask]

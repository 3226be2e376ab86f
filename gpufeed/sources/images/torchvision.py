"""The small image sets that torchvision keeps in memory."""

from __future__ import annotations

import os
import re
import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import numpy as np
from pydantic import BeforeValidator

from gpufeed.columns import Array
from gpufeed.errors import ConfigError, DataError
from gpufeed.io import locations
from gpufeed.io.locations import Location, PathOrUrl, StorageOptions
from gpufeed.io.urls import Url
from gpufeed.sources.base import Source, Split, existing
from gpufeed.sources.listing.scan import entries
from gpufeed.sources.samples import Samples

Name = Literal["MNIST", "FashionMNIST", "KMNIST", "QMNIST", "EMNIST", "CIFAR10", "CIFAR100", "SVHN"]


def _proper_name(name: Any) -> Any:
    """People also write `cifar-10` and `fashion_mnist`."""
    if not isinstance(name, str):
        return name
    return {proper.lower(): proper for proper in get_args(Name)}.get(re.sub("[-_ ]", "", name.lower()), name)


@dataclass(frozen=True)
class Torchvision(Source):
    """MNIST and its family, CIFAR10, CIFAR100 or SVHN, from the files that torchvision keeps.

    Args:
        name: `MNIST`, `FashionMNIST`, `KMNIST`, `QMNIST`, `EMNIST`, `CIFAR10`, `CIFAR100` or `SVHN`.
        root: The folder that you would give to torchvision.
        train: False gives the test set.
        download: Whether torchvision may fetch the files if they are missing.
        subset: For EMNIST: `byclass`, `bymerge`, `balanced`, `letters`, `digits` or `mnist`.
        storage_options: What fsspec needs for URLs, such as an endpoint or credentials.
    """

    name: Annotated[Name, BeforeValidator(_proper_name)]
    root: PathOrUrl
    _: KW_ONLY
    train: bool = True
    download: bool = False
    subset: Literal["byclass", "bymerge", "balanced", "letters", "digits", "mnist"] | None = None
    storage_options: StorageOptions = None
    path_keys = ("root",)

    def _check(self) -> None:
        if self.download and isinstance(self.root, Url):
            raise ConfigError("`download` needs a local `root`. Remove it, or give a folder.", key="download")
        if self.name == "EMNIST" and self.subset is None:
            raise ConfigError(
                "EMNIST needs a `subset`: byclass, bymerge, balanced, letters, digits or mnist.", key="name"
            )
        if self.name != "EMNIST" and self.subset is not None:
            raise ConfigError(f"{self.name} has no subsets. Remove `subset`, which is for EMNIST.", key="subset")

    def _open(self, fitted: Mapping[str, Any] | None, split: Split) -> Samples:
        root = self.root if isinstance(self.root, Url) else Path(os.path.abspath(os.path.expanduser(self.root)))
        if isinstance(root, Path) and not self.download and not root.exists():
            try:
                existing(root, "root")
            except ConfigError as error:
                raise ConfigError(f"{error} To fetch {self.name} into it, set `download: true`.", key="root") from None
        dataset = self._from_server(root) if isinstance(root, Url) else self._dataset(root, root)
        pixels = np.asarray(dataset.data)
        if self.name == "SVHN":
            labels, classes = np.atleast_1d(dataset.labels), [str(digit) for digit in range(10)]
        else:
            labels, classes = np.asarray(dataset.targets, np.int64), list(dataset.classes)
            pixels = pixels[:, None] if pixels.ndim == 3 else pixels.transpose(0, 3, 1, 2)
        if labels.ndim == 2:
            labels = labels[:, 0].copy()  # QMNIST's other columns describe the writer
        if len(labels) != len(pixels):
            raise DataError(
                f"{root}: {self.name} has {len(pixels):,} images but {len(labels):,} labels. Download it again.",
                key="root",
            )
        columns = {
            "image": Array(np.ascontiguousarray(pixels), "image", never_changes=True),
            "label": Array(labels, never_changes=True),
        }
        rows = split(len(labels), labels)
        return Samples(columns, ("image", "label"), len(labels), rows, tuple(classes), "label", {"classes": classes})

    def _from_server(self, root: Url) -> Any:
        """torchvision reads local files, and holds all that they give in memory."""
        place = _location(self.name, self.train)
        names = [place] if self.name == "SVHN" else [f"{place}/{name}" for name in entries(root / place)[1]]
        with tempfile.TemporaryDirectory() as folder:
            for name in names:
                if not name.endswith((".gz", ".zip")) and (self.subset is None or f"-{self.subset}-" in name):
                    Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(locations.local_copy(root / name), Path(folder, name))
            return self._dataset(Path(folder), root)

    def _dataset(self, folder: Path, root: Location) -> Any:
        from torchvision import datasets

        options: dict[str, Any] = {"train": self.train}
        if self.name == "SVHN":
            options = {"split": "train" if self.train else "test"}
        elif self.subset is not None:
            options["split"] = self.subset
        kind = getattr(datasets, self.name)
        if issubclass(kind, datasets.MNIST):
            # torchvision prefers the pickles that its old releases left in `processed`, and has no checksum for them.
            kind = type(self.name, (kind,), {"_check_legacy_exist": lambda dataset: False})
        try:
            return kind(str(folder), download=self.download, **options)
        except ImportError as error:
            raise ConfigError(f"torchvision needs {error.name} to read {self.name}. Install it.", key="name") from None
        except Exception as error:  # torchvision checks its files with asserts and built-in errors of many types
            if self.download:
                problem = f"could not be downloaded or read ({error}). Check the network, or copy its files there."
            elif "not found" in str(error):
                problem = (
                    "is not there, or fails its checksum. `root` is the folder that holds "
                    f"{_location(self.name, self.train)}. To fetch it, set `download: true`."
                )
            else:
                problem = f"is damaged or cut short ({error!r}). Delete its files, and set `download: true`."
            raise DataError(f"{root}: {self.name} {problem}", key="root") from None


def _location(name: str, train: bool) -> str:
    places = {
        "CIFAR10": "cifar-10-batches-py",
        "CIFAR100": "cifar-100-python",
        "SVHN": f"{'train' if train else 'test'}_32x32.mat",
    }
    return places.get(name, f"{name}/raw")

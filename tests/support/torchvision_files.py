"""Write tiny data sets in the file formats of torchvision's MNIST family, CIFAR and SVHN."""

import hashlib
import pickle
import struct
from pathlib import Path

import numpy as np
from torchvision import datasets


def write_idx(path, array):
    code = {"uint8": 8, "int32": 12}[array.dtype.name]
    header = struct.pack(f">HBB{array.ndim}I", 0, code, array.ndim, *array.shape)
    Path(path).write_bytes(header + array.astype(array.dtype.newbyteorder(">")).tobytes())


def write_mnist(root, name="MNIST", train=60, test=20, subset="digits", seed=0):
    """Write MNIST, FashionMNIST, KMNIST, QMNIST or EMNIST under `root`, which is returned."""
    rng = np.random.default_rng(seed)
    raw = Path(root, name, "raw")
    raw.mkdir(parents=True, exist_ok=True)
    for part, count in (("train", train), ("test", test)):
        stem = {"QMNIST": f"qmnist-{part}", "EMNIST": f"emnist-{subset}-{part}"}.get(name, part.replace("test", "t10k"))
        labels = _labels(rng, count, 10)
        write_idx(raw / f"{stem}-images-idx3-ubyte", rng.integers(0, 256, (count, 28, 28), np.uint8))
        if name == "QMNIST":
            columns = np.column_stack([labels, rng.integers(0, 1000, (count, 7))])
            write_idx(raw / f"{stem}-labels-idx2-int", columns.astype(np.int32))
        else:
            write_idx(raw / f"{stem}-labels-idx1-ubyte", labels.astype(np.uint8))
    return root


def write_cifar(root, monkeypatch, name="CIFAR10", train=60, test=20, seed=0):
    """Write CIFAR10 or CIFAR100 under `root`, which is returned. torchvision's checksums are patched to match."""
    rng = np.random.default_rng(seed)
    kind = getattr(datasets, name)
    folder = Path(root, kind.base_folder)
    folder.mkdir(parents=True, exist_ok=True)
    classes, label_key = (10, "labels") if name == "CIFAR10" else (100, "fine_labels")
    for attribute, count in (("train_list", train), ("test_list", test)):
        files = [file for file, _ in getattr(kind, attribute)]
        listed = []
        for file, labels in zip(files, np.array_split(_labels(rng, count, classes), len(files)), strict=True):
            batch = {"data": rng.integers(0, 256, (len(labels), 3072), np.uint8), label_key: labels.tolist()}
            (folder / file).write_bytes(pickle.dumps(batch))
            listed.append([file, _md5(folder / file)])
        monkeypatch.setattr(kind, attribute, listed)
    meta = folder / kind.meta["filename"]
    meta.write_bytes(pickle.dumps({kind.meta["key"]: [f"class {label}" for label in range(classes)]}))
    monkeypatch.setattr(kind, "meta", {**kind.meta, "md5": _md5(meta)})
    return root


def write_svhn(root, monkeypatch, train=60, test=20, seed=0):
    """Write SVHN under `root`, which is returned. torchvision's checksums are patched to match."""
    from scipy.io import savemat

    rng = np.random.default_rng(seed)
    Path(root).mkdir(parents=True, exist_ok=True)
    for part, count in (("train", train), ("test", test)):
        url, file, _ = datasets.SVHN.split_list[part]
        labels = _labels(rng, count, 10).astype(np.uint8)[:, None] + 1  # SVHN writes the digit 0 as 10
        savemat(Path(root, file), {"X": rng.integers(0, 256, (32, 32, 3, count), np.uint8), "y": labels})
        monkeypatch.setitem(datasets.SVHN.split_list, part, [url, file, _md5(Path(root, file))])
    return root


def _labels(rng, count, classes):
    return rng.permutation(np.arange(count) % classes)


def _md5(path):
    return hashlib.md5(path.read_bytes()).hexdigest()

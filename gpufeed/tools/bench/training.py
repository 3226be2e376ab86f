"""A real training step for `--model`, and the ceiling of replaying one batch."""

from __future__ import annotations

import importlib
import math
import os
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torchvision import models

from gpufeed.base import devices
from gpufeed.errors import ConfigError, suggest
from gpufeed.loader import DataLoader
from gpufeed.tools.bench.timing import Contender, now
from gpufeed.tools.bench.workloads import Workload

CEILING = "one batch, replayed"
_HIDDEN = 256
# Small, so that no weight becomes NaN or denormal and changes the step's speed.
_LEARNING_RATE = 1e-5


class Unsuited(ConfigError):
    """The model cannot train on these batches."""


def check_model(name: str) -> None:
    """Refuse a wrong name before any data is opened."""
    if ":" in name:
        _function(name)
    elif name not in (known := ["mlp", *models.list_models()]):
        raise ConfigError(f"--model {name}: give mlp, a torchvision model or module:function. {suggest(name, known)}")


class Training:
    """One model, which every contender trains in turn. A batch's first two fields are its input and target."""

    def __init__(self, name: str, workload: Workload, device: torch.device) -> None:
        if any(group.views for group in workload.pipeline._recipe.groups):
            raise Unsuited(f"--model {name} has no loss for several views. Leave it out, to time the loaders alone.")
        with DataLoader(workload.pipeline, workload.batch_size, device=device, on_error="skip") as loader:
            self._batch = next(iter(loader))
        inputs, targets = _split(self._batch)
        self._detects = isinstance(inputs, list)
        self._size, self._device = len(inputs), device
        self._model = _build(name, inputs, targets, len(workload.pipeline.classes)).to(device).train()
        parameters = list(self._model.parameters())
        if not parameters:
            raise ConfigError(f"--model {name}: the model has no parameters to train.")
        self._optimiser = torch.optim.SGD(parameters, _LEARNING_RATE)
        try:
            self.step(self._batch)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError, ValueError, AssertionError, IndexError) as error:
            shape = f"lists of {len(inputs)} images" if self._detects else f"batches of shape {list(inputs.shape)}"
            raise Unsuited(f"--model {name} cannot train on {shape}: {error}. Choose another model.") from error
        self._batch = _repeated(self._batch, workload.batch_size, self._size)

    @property
    def ceiling(self) -> Contender:
        return Contender(CEILING, lambda: [self._batch], len(_split(self._batch)[0]), baseline=False)

    def step_seconds(self) -> float:
        """Time one step."""
        devices.synchronize(self._device)
        began = now()
        self.step(self._batch)
        devices.synchronize(self._device)
        return now() - began

    def step(self, batch: Any) -> None:
        inputs, targets = _split(batch)
        if self._detects:
            loss = torch.stack([*self._model([image.float() for image in inputs], targets).values()]).sum()
        else:
            tokens = not inputs.is_floating_point() and inputs.dtype != torch.uint8
            loss = _loss(self._model(inputs if tokens else inputs.float()), targets)
        self._optimiser.zero_grad()
        loss.backward()
        self._optimiser.step()


def _split(batch: Any) -> tuple[Any, Any]:
    fields = list(batch.values() if isinstance(batch, Mapping) else batch)
    return fields[0], fields[1] if len(fields) > 1 else None


def _repeated(value: Any, size: int, had: int) -> Any:
    """The batch, filled up to `size` samples where the data has fewer."""
    if had == size:
        return value
    places = [place % had for place in range(size)]
    fields = [part for part in _split(value) if part is not None]
    return [part[places] if isinstance(part, torch.Tensor) else [part[at] for at in places] for part in fields]


def _loss(output: Any, targets: Any) -> torch.Tensor:
    if isinstance(output, Mapping):
        output = next(iter(output.values()))
    if isinstance(output, tuple | list):
        output = output[0]
    if isinstance(targets, torch.Tensor):
        if targets.is_floating_point() and targets.shape == output.shape:
            return nn.functional.mse_loss(output, targets.to(output.dtype))
        if not targets.is_floating_point() and output.ndim > 1 and targets.shape == output[:, 0].shape:
            # A mask's ignore value is no class, and would end a GPU's context.
            return nn.functional.cross_entropy(output, targets.long().clamp(0, output.shape[1] - 1))
    return output.square().mean()  # the loss is a tiny part of a step, so any will do


def _build(name: str, inputs: Any, targets: Any, classes: int) -> nn.Module:
    floats = isinstance(targets, torch.Tensor) and targets.is_floating_point() and targets.ndim == 2
    outputs = targets.shape[1] if floats else max(classes, 2)
    if ":" in name:
        model = _function(name)()
        if not isinstance(model, nn.Module):
            raise ConfigError(f"--model {name}: it returned {type(model).__name__}. Return a torch.nn.Module.")
        return model
    if name != "mlp":
        options = {"num_classes": outputs}
        if name in models.list_models(models.detection) + models.list_models(models.segmentation):
            options["weights_backbone"] = None  # type: ignore[assignment]  # the default would be downloaded
        return models.get_model(name, **options)
    if not isinstance(inputs, torch.Tensor):
        raise Unsuited("--model mlp needs samples of one size. For detection, try fasterrcnn_mobilenet_v3_large_fpn.")
    sides = math.prod(inputs.shape[1:]), _HIDDEN
    hidden = [layer for side in sides for layer in (nn.Linear(side, _HIDDEN), nn.ReLU())]
    return nn.Sequential(_Rows(), *hidden, nn.Linear(_HIDDEN, outputs))


class _Rows(nn.Module):
    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return inputs.reshape(len(inputs), -1).float()


def _function(name: str) -> Any:
    module_name, _, attribute = name.rpartition(":")
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    module_name = module_name.removesuffix(".py").replace("\\", "/").removeprefix("./").replace("/", ".")
    try:
        module = importlib.import_module(module_name)
    except (ImportError, ValueError, TypeError) as error:
        raise ConfigError(
            f"--model {name}: cannot import {module_name!r} ({error}). Run from the folder that holds it."
        ) from error
    if not callable(function := getattr(module, attribute, None)):
        public = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise ConfigError(f"--model {name}: {module_name} has no function {attribute!r}. {suggest(attribute, public)}")
    return function

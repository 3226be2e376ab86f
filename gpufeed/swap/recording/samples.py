"""Run a dataset's code under a recording, and give its samples with a Record for each image that can still wait."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image

from gpufeed.base.nested import replaced
from gpufeed.swap.recording import images, tensors
from gpufeed.swap.recording.arrays import RecordedArray, real_array
from gpufeed.swap.recording.calls import record_of
from gpufeed.swap.recording.hooks import recording_in
from gpufeed.swap.recording.intercepts import intercepts
from gpufeed.swap.recording.records import Record, Recording


def record(recording: Recording, read: Callable[[], Any]) -> Any:
    """Call `read` under a recording, and return its samples.

    Any other recorded image that its code still holds by then is made into a real one.
    """
    libraries = intercepts()
    if libraries.patched:
        recording.note(f"{libraries.patched} has been replaced, so nothing is recorded.")
    with libraries.hooks:
        try:
            with recording_in(recording):
                samples = read()
            if not recording.records:
                return samples
            samples = replaced(samples, _detached)  # which lets go of the objects that stood for the records
        finally:
            _make_all_held(recording)
        return replaced(samples, _unless_made)


def _detached(part: Any) -> Any:
    """The record in place of a recorded tensor or array of a sample. Anything else stays as it is."""
    if images.is_pillows(part):
        images.leave_encoded(part)  # as Hugging Face's samples hold the opened file beside its tensor
        return part
    record = record_of(part)
    if record is None or (type(part) is not RecordedArray and tensors.has_own_attributes(part)):
        return part
    return record


def _make_all_held(recording: Recording) -> None:
    """Make each recorded image that the user's code still holds into a real one."""
    for record, holder in recording.held():
        if record.form is Image.Image:
            images.make_image(holder)
        elif record.form is np.ndarray:
            record.value()
        else:
            tensors.make_tensor(holder)


def _unless_made(part: Any) -> Any:
    if type(part) is Record:
        return part.value() if part.is_made else part
    return real_array(tensors.real_tensor(part))

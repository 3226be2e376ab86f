"""The `torch` engine: threads read and decode, or gather, and what they make crosses in pinned memory."""

from __future__ import annotations

import torch

from gpufeed.base import devices
from gpufeed.errors import UnreadableSamples, warn
from gpufeed.io.decode import READ_MODES, encoded, torchvision_decoder, upright
from gpufeed.io.pictures import Decoding, Picture
from gpufeed.runtime.engine import EngineExecutor


class TorchExecutor(EngineExecutor):
    #: None until nvJPEG has decoded something, or has failed on files that the host could decode.
    _nvjpeg_works: bool | None = None

    def decode(self, pictures: list[Picture], how: Decoding) -> list[torch.Tensor]:
        """On CUDA, all JPEGs in one call to nvJPEG."""
        jpegs = [place for place, picture in enumerate(pictures) if picture.format == "jpeg"]
        if self.device.type != "cuda" or self._nvjpeg_works is False or not jpegs:
            return super().decode(pictures, how)
        try:
            images = dict(zip(jpegs, self._nvjpeg([pictures[place] for place in jpegs], how), strict=True))
        except RuntimeError as error:
            if devices.is_out_of_memory(error):
                raise
            decoded = super().decode(pictures, how)  # if a file is at fault, this names it
            self._nvjpeg_works = self._nvjpeg_works or False
            scope = "the batches that it refuses" if self._nvjpeg_works else "all images"
            warn(f"nvJPEG failed ({str(error).splitlines()[0]}), so {scope} are decoded on the CPU.")
            return decoded
        self._nvjpeg_works = True
        others = [place for place in range(len(pictures)) if place not in images]
        try:
            images |= zip(others, super().decode([pictures[place] for place in others], how), strict=True)
        except UnreadableSamples as error:
            raise error.among(others) from None
        return [images[place] for place in range(len(pictures))]

    def _nvjpeg(self, pictures: list[Picture], how: Decoding) -> list[torch.Tensor]:
        decoder = torchvision_decoder("decode_jpegs_cuda")
        if decoder is None:
            raise RuntimeError("this torchvision has no GPU decoder")
        # torchvision allocates on this stream but decodes on another, without waiting, so it could overwrite a freed
        # block that queued kernels still read (pytorch/vision pull request 9606).
        devices.drain(self.device)
        images = decoder([encoded(picture) for picture in pictures], READ_MODES[how.mode], self.device)
        return [upright(image, picture.orientation) for image, picture in zip(images, pictures, strict=True)]

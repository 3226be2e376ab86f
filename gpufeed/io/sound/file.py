"""Read any stretch of a sound file, with the samples that decoding all of it would give."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import IO, Any, TypeVar, cast

import numpy as np

from gpufeed.errors import ConfigError, DataError
from gpufeed.io import formats
from gpufeed.io.sound import containers, mp3

T = TypeVar("T")

#: The most that a header may claim.
MAX_HOURS, MAX_RATE = 24, 768_000
#: What libsndfile gives as the length where the header has none.
_UNKNOWN = 2**63 - 1
#: How many values are decoded at once, and how many are held of a file that had to be decoded to find its length.
_BLOCK_VALUES, _HELD_VALUES = 2**18, 2**22
#: The encodings in which a seek lands on the very samples of a whole decode. FLAC's count as PCM.
_SEEKS_EXACTLY = ("PCM", "FLOAT", "DOUBLE", "ULAW", "ALAW")
_CUT = "the file is cut short or damaged. Restore it, or remove it."


def libraries() -> tuple[ModuleType, ModuleType]:
    """soundfile and soxr."""
    try:
        import soundfile
        import soxr
    except (ImportError, OSError) as error:
        raise ConfigError(
            f"Reading sound needs soundfile and soxr ({error}). "
            'Run `pip install soundfile soxr`, or in gpufeed\'s folder `pip install ".[audio]"`.'
        ) from None
    return soundfile, soxr


@functools.cache
def _decoder_class() -> Any:
    class Decoder(libraries()[0].SoundFile):  # type: ignore[misc, name-defined]
        def seekable(self) -> bool:
            """Otherwise soundfile seeks after each read, which changes the samples that follow in an MP3."""
            return False

    return Decoder


class SoundFile:
    """An open file, for one thread. Only its header has been read, until `measure` is called.

    Attributes:
        rate: The samples a second.
        channels: Those of the file.
        frames: The samples in each channel.
    """

    def __init__(self, file: IO[bytes], name: str) -> None:
        self.name, self._file = name, file
        self._decoder = decoder = self._open()
        self.rate: int = decoder.samplerate
        self.channels: int = decoder.channels
        self.frames: int = decoder.frames
        self._is_mp3 = decoder.subtype.startswith("MPEG")  # it may lie inside a WAV file
        self._position = self._last_seek = 0
        self._held: np.ndarray | None = None

    @classmethod
    @contextlib.contextmanager
    def opened(cls, file: IO[bytes], name: str) -> Iterator[SoundFile]:
        """It closes the `file` too. Whatever goes wrong with it is a DataError."""
        with file:
            sound = cls(file, name)
            try:
                sound._check_header()
                yield sound
            except (libraries()[0].SoundFileError, OSError):
                raise DataError(f"{name}: {_CUT}") from None
            finally:
                sound._decoder.close()

    @property
    def has_length(self) -> bool:
        return self.frames != _UNKNOWN

    @property
    def fits_int16(self) -> bool:
        return self._decoder.subtype in ("PCM_16", "PCM_S8", "PCM_U8", "ULAW", "ALAW")

    def measure(self) -> None:
        """Make sure of `frames`, and refuse a file that is cut short or empty."""
        decoder = self._decoder
        if self._is_mp3:
            is_cut = self._measure_mp3()
        elif not self.has_length:
            self._count()
            is_cut = False
        elif decoder.format == "OGG":
            if self._look(containers.is_chained_ogg):
                raise DataError(
                    f"{self.name}: it holds several streams in a row, of which soundfile reads only the first. "
                    "Convert it to FLAC, as with `ffmpeg -i old.ogg new.flac`."
                )
            tail = self._look(containers.ogg_tail)
            is_cut = tail is None
            self._last_seek = self.frames - tail if tail and decoder.subtype == "VORBIS" else 0
        else:
            stated = self._look(containers.sphere_frames) if decoder.format == "NIST" else 0
            is_cut = self.frames < stated or containers.is_cut_wav(decoder.extra_info)
            self._last_seek = self.frames if decoder.subtype.startswith(_SEEKS_EXACTLY) else 0
        if is_cut:
            raise DataError(f"{self.name}: {_CUT}")
        if not self.frames:
            raise DataError(f"{self.name}: it holds no samples. Remove it.")
        if decoder.format == "FLAC" and self._last_seek:  # or else only the clips near its end would fail
            self.read(self.frames - 1, self.frames, np.empty((1, 1), np.float32))

    def read(self, start: int, stop: int, out: np.ndarray) -> None:
        """Write these frames into the (frames, channels) `out`. Another number of channels gets the file's mean."""
        if self._held is not None:
            _mix(self._held[start:stop], out)
            return
        self._go_to(start)
        for block in self._blocks(stop - start):
            _mix(block, out[self._position - len(block) - start : self._position - start])
        if self._position != stop:
            raise DataError(f"{self.name}: {_CUT}")
        if self._decoder.subtype in ("FLOAT", "DOUBLE") and not np.isfinite(out).all():
            raise DataError(f"{self.name}: some of its samples are NaN or infinite. Mend it, or remove it.")

    def _open(self) -> Any:
        """By its path, libsndfile reads a file without the GIL. That fails for an MP3 beside macOS's `._` file."""
        path = getattr(self._file, "name", None)
        for source in [path, self._file] if isinstance(path, str) else [self._file]:
            self._file.seek(0)
            # soundfile cannot encode every name, and asks for more arguments if one ends in `.raw`.
            with contextlib.suppress(libraries()[0].SoundFileError, UnicodeError, TypeError):
                return _decoder_class()(source)
        raise self._undecodable()

    def _look(self, function: Callable[[IO[bytes]], T]) -> T:
        """What `function` finds in the file, which the decoder may be reading too."""
        place = self._file.tell()
        found = function(self._file)
        self._file.seek(place)
        return found

    def _undecodable(self) -> DataError:
        self._file.seek(0)
        head = self._file.read(formats.SIGNATURE_BYTES)
        if not head:
            return DataError(f"{self.name}: the file is empty. Restore it, or remove it.")
        if head[4:8] == b"ftyp" or os.path.splitext(self.name)[1].lower() in (".aac", ".wma", ".webm"):
            return DataError(f"{self.name}: soundfile cannot decode AAC, WMA or a video's sound. Convert it to FLAC.")
        if formats.identify(head) is not formats.SOUND:
            formats.refuse_other_format(head, self.name, "sound")
        return DataError(
            f"{self.name}: it holds no sound that can be decoded. Restore it, or convert it to WAV, FLAC, Ogg or MP3."
        )

    def _check_header(self) -> None:
        if self.rate > MAX_RATE:
            raise DataError(f"{self.name}: its rate of {self.rate:,} Hz is above the limit of {MAX_RATE:,}. Remove it.")
        if self.has_length and self.frames > MAX_HOURS * 3600 * self.rate:
            raise DataError(
                f"{self.name}: it claims {self.frames / self.rate / 3600:,.1f} hours, above the limit of {MAX_HOURS}. "
                "Split it, or restore it if its header is damaged."
            )

    def _measure_mp3(self) -> bool:
        """Find its length, and say whether it is cut short. libsndfile stops at the length that it expects."""
        claimed, content = self.frames, self._look(mp3.content)
        if content.ends_in_frame or containers.is_cut_wav(self._decoder.extra_info):
            return True
        if content.exceeds(claimed) and not content.has_xing:
            self._decoder.close()
            self._file = cast(IO[bytes], mp3.Lengthened(self._file))
            self._decoder, self.frames = self._open(), content.samples
        self._count()
        if content.exceeds(self.frames):
            raise DataError(
                f"{self.name}: it holds {content.samples / self.rate:,.1f} s, of which soundfile reads only "
                f"{self.frames / self.rate:,.1f}, as happens with files that were joined. Write it again, as with "
                "`ffmpeg -i old.mp3 new.flac`."
            )
        return content.lacks_bytes and self.frames < claimed

    def _count(self) -> None:
        """Decode the whole file, as its header may overstate its length. A short one is then held."""
        blocks, most = [], _HELD_VALUES // self.channels
        holds = self.frames <= most or not self.has_length
        for block in self._blocks(min(self.frames, MAX_HOURS * 3600 * self.rate + 1)):
            if holds and self._position <= most:
                blocks.append(block)
        self.frames = self._position
        self._check_header()
        if blocks and self.frames <= most:
            self._held = np.concatenate(blocks)

    def _go_to(self, frame: int) -> None:
        """Seek as far as that is exact, and decode the rest of the way."""
        target = max(min(frame, self._last_seek), 0)
        if frame < self._position and not self._decoder.subtype.startswith(_SEEKS_EXACTLY):
            self._decoder.close()
            self._decoder, self._position = self._open(), 0
        if not target <= self._position <= frame:
            self._position = self._decoder.seek(target)
        for _ in self._blocks(frame - self._position):
            pass

    def _blocks(self, count: int) -> Iterator[np.ndarray]:
        """Up to `count` frames from where the decoder stands."""
        stop = self._position + count
        if self._is_mp3 and not self._position:
            self._decoder.seek(0)  # as `soundfile.read` does, after which some MP3s round differently
        while wanted := min(stop - self._position, _BLOCK_VALUES // self.channels):
            block = self._decoder.read(wanted, "float32", always_2d=True)
            if not len(block):
                return
            self._position += len(block)
            yield block


def _mix(block: np.ndarray, out: np.ndarray) -> None:
    if block.shape[1] in (1, out.shape[1]):
        out[:] = block
    else:  # NumPy's own mean is slow along a short axis
        out[:] = (functools.reduce(np.add, block.T) / np.float32(block.shape[1]))[:, None]

"""Any stretch of a sound file has the samples of a whole decode, and a bad file says what is wrong."""

import io
import struct
import sys
import tracemalloc

import numpy as np
import pytest
import torch

from gpufeed import DataError
from gpufeed.io.sound import file as sound_file
from gpufeed.io.sound.file import SoundFile
from gpufeed.io.sound.resampling import read_resampled, resampled_length
from tests.support.opened import damaged
from tests.support.sounds import decoded, soundfile, write_sound

ENCODINGS = [
    *(("wav", subtype) for subtype in ("PCM_16", "PCM_24", "PCM_U8", "FLOAT", "ULAW", "IMA_ADPCM", "GSM610")),
    *(("flac", None), ("ogg", "VORBIS"), ("ogg", "OPUS"), ("mp3", None), ("aiff", None)),
]


def stretch(path, rate, start=0, count=None, channels=1, in_memory=False):
    with SoundFile.opened(io.BytesIO(path.read_bytes()) if in_memory else path.open("rb"), str(path)) as file:
        file.measure()
        out = np.empty((channels, resampled_length(file, rate) - start), np.float32)[:, :count]
        read_resampled(file, rate, start, out)
    return torch.from_numpy(out)


def assert_stretches_are_exact(path, rate, channels=1):
    whole = decoded(path, rate, channels)
    assert torch.equal(stretch(path, rate, channels=channels), whole)
    length = whole.shape[1]
    for start in (1, length // 3, length // 2, length - 9000, length - 2500, length - 1):
        found = stretch(path, rate, start, 2000, channels, in_memory=start % 2)
        assert torch.equal(found, whole[:, start : start + 2000]), start


@pytest.mark.parametrize(("extension", "subtype"), ENCODINGS)
def test_a_stretch_has_the_bits_of_a_whole_decode(tmp_path, extension, subtype):
    path = write_sound(tmp_path / f"a.{extension}", 2, 24000, 1 if subtype == "GSM610" else 2, subtype=subtype)
    assert_stretches_are_exact(path, 24000, channels=2)
    assert_stretches_are_exact(path, 16000)


@pytest.mark.parametrize("name", ["robin.ogg", "speech.ogg", "nasa.mp3"])
def test_so_has_one_of_a_real_recording(real_data, name):
    assert_stretches_are_exact(real_data / "audio" / name, 16000)


@pytest.mark.parametrize(("own", "rate"), [(44100, 16000), (8000, 48000), (96000, 8000), (22051, 22050)])
def test_at_any_pair_of_rates(tmp_path, own, rate):
    assert_stretches_are_exact(write_sound(tmp_path / "a.wav", 2.01, own), rate)


@pytest.mark.parametrize("extension", ["wav", "mp3"])
def test_a_long_file_has_the_same_bits_in_any_stretch_and_soxrs_up_to_rounding(tmp_path, monkeypatch, extension):
    monkeypatch.setattr(sound_file, "_HELD_VALUES", 1000)
    path = write_sound(tmp_path / f"a.{extension}", 63, 11025)
    whole = stretch(path, 8000)
    torch.testing.assert_close(whole, decoded(path, 8000), rtol=0, atol=1e-6)
    for start in (29 * 8000, 30 * 8000, 45 * 8000 + 1, 60 * 8000 - 1):
        assert torch.equal(stretch(path, 8000, start, 16000), whole[:, start : start + 16000])


def test_other_channels_get_the_mean(tmp_path):
    path = write_sound(tmp_path / "a.wav", channels=6)
    torch.testing.assert_close(stretch(path, 16000, channels=2), decoded(path, channels=2))


def test_a_clip_of_an_hour_takes_no_more_memory_than_one_of_a_minute(tmp_path):
    peaks = []
    for seconds in (60, 3600):
        path = write_sound(tmp_path / f"{seconds}.wav", 0, 44100)
        with path.open("r+b") as file:  # silence, which takes no room on most disks
            file.seek(40)
            file.write(struct.pack("<I", 88200 * seconds))
            file.truncate(44 + 88200 * seconds)
        tracemalloc.start()
        assert stretch(path, 16000, (seconds - 5) * 16000, 64000).shape == (1, 64000)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.1 * peaks[0]


@pytest.mark.parametrize("extension", ["wav", "flac", "ogg", "mp3", "aiff", "rf64", "w64", "au", "nist"])
@pytest.mark.parametrize("share", [0, 0.002, 0.6, 0.97])
def test_a_cut_file_is_refused_even_for_a_clip_of_its_start(tmp_path, extension, share):
    path = write_sound(tmp_path / f"a.{extension}", 3)
    assert torch.equal(stretch(path, 16000), decoded(path))
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * share)])
    with pytest.raises(DataError, match=rf"a\.{extension}: .*(empty|cut short|no sound|no samples)"):
        stretch(path, 16000, 0, 100)


@pytest.mark.parametrize("extension", ["wav", "flac", "ogg", "mp3"])
def test_a_damaged_file_gives_samples_or_an_error_with_its_name(tmp_path, extension):
    path = write_sound(tmp_path / f"a.{extension}", 0.2)
    for data in damaged(path.read_bytes(), 40):
        path.write_bytes(data)
        try:
            assert stretch(path, 8000, count=500).isfinite().all()
        except DataError as error:
            assert str(path) in str(error)


def edited(path, at, data):
    content = bytearray(path.read_bytes())
    content[at : at + len(data)] = data
    path.write_bytes(content)
    return path


def flac_claiming(path, count):
    """The length is the last 36 bits of these eight bytes."""
    others = int.from_bytes(write_sound(path).read_bytes()[18:26], "big") >> 36 << 36
    return edited(path, 18, (others + count).to_bytes(8, "big"))


def test_files_that_were_written_to_a_pipe_or_tagged_later_are_whole(tmp_path):
    clean = decoded(write_sound(tmp_path / "clean.wav"))
    for size in (0xFFFFFFFF, 0x7FFFF000):
        assert torch.equal(stretch(edited(write_sound(tmp_path / "a.wav"), 40, struct.pack("<I", size)), 16000), clean)
    assert torch.equal(stretch(flac_claiming(tmp_path / "a.flac", 0), 16000), decoded(write_sound(tmp_path / "b.flac")))
    for path in write_sound(tmp_path / "a.ogg"), write_sound(tmp_path / "a.mp3"):
        expected = decoded(path)
        path.write_bytes(path.read_bytes() + b"TAG".ljust(128, b"\0"))
        assert torch.equal(stretch(path, 16000), expected)


def test_an_mp3_beside_the_file_that_macos_leaves_is_read(tmp_path):
    expected = decoded(path := write_sound(tmp_path / "a.mp3"))
    (tmp_path / "._a.mp3").write_bytes(b"\0\5\x16\7\0\2\0\0Mac OS X".ljust(4096, b"\0"))
    assert torch.equal(stretch(path, 16000), expected)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have no such names")
def test_a_name_need_not_be_utf8(tmp_path):
    expected = decoded(path := write_sound(tmp_path / "a.ogg"))
    assert torch.equal(stretch(path.rename(tmp_path / "\udce9.ogg"), 16000), expected)


def test_an_mp3_whose_header_overstates_its_length_has_the_length_that_decodes(tmp_path):
    path = write_sound(tmp_path / "a.mp3", 1)
    edited(path, path.read_bytes().index(b"Xing") + 8, struct.pack(">I", 100))
    assert soundfile.info(path).frames > decoded(path).shape[1]
    assert torch.equal(stretch(path, 16000), decoded(path))


def remuxed(source, target, **options):
    """The MP3's frames, as FFmpeg copies them."""
    av = pytest.importorskip("av")
    with av.open(str(source)) as given, av.open(str(target), "w", options=options) as made:
        stream = made.add_stream_from_template(given.streams.audio[0])
        for packet in (one for one in given.demux(audio=0) if one.size):
            packet.stream = stream
            made.mux(packet)
    return target


@pytest.mark.parametrize("rate", [8000, 22050, 44100])
def test_an_mp3_without_a_xing_header_is_cut_if_it_ends_inside_a_frame(tmp_path, rate):
    constant = write_sound(tmp_path / "a.mp3", 2, rate, bitrate_mode="CONSTANT", compression_level=0.5)
    whole = (path := remuxed(constant, tmp_path / "b.mp3", write_xing="0")).read_bytes()
    for tag in (b"", b"TAG".ljust(128, b"\0"), b"APETAGEX".ljust(32, b"\0")):
        path.write_bytes(whole + tag)
        assert torch.equal(stretch(path, rate), decoded(path))
    for size in (len(whole) - 1, len(whole) // 2 + 7):
        path.write_bytes(whole[:size])
        with pytest.raises(DataError, match=r"b\.mp3: .*cut short"):
            stretch(path, rate, 0, 100)


@pytest.mark.parametrize(("rate", "held"), [(44100, 2**22), (16000, 1000)])
def test_an_mp3_whose_length_soundfile_guesses_too_short_is_read_whole(tmp_path, monkeypatch, rate, held):
    """It guesses from the first frame, which takes far more bytes than those of the quiet tone."""
    av = pytest.importorskip("av")
    monkeypatch.setattr(sound_file, "_HELD_VALUES", held)
    noise, tone = np.random.default_rng(0).uniform(-0.5, 0.5, 5000), 0.1 * np.sin(np.arange(80000) * 0.05)
    soundfile.write(tmp_path / "a.mp3", np.concatenate([noise, tone]), rate)
    path = remuxed(tmp_path / "a.mp3", tmp_path / "b.mp3", write_xing="0")
    with av.open(str(path)) as container:
        whole = torch.from_numpy(np.hstack([frame.to_ndarray() for frame in container.decode(audio=0)]))
    ours, start = stretch(path, rate), decoded(path)
    assert start.shape[1] < 0.8 * whole.shape[1]
    torch.testing.assert_close(ours, whole, rtol=0, atol=1e-5)
    assert torch.equal(ours[:, : start.shape[1]], start)
    assert torch.equal(stretch(path, rate, 80000, in_memory=True), ours[:, 80000:])


def test_an_mp3_inside_a_wav_file(tmp_path):
    path = remuxed(
        write_sound(tmp_path / "a.mp3", 2, 44100, bitrate_mode="CONSTANT", compression_level=0.5), tmp_path / "a.wav"
    )
    assert_stretches_are_exact(path, 16000)


def test_a_clip_of_a_long_mp3_takes_no_more_memory_than_one_of_a_short_one(tmp_path, monkeypatch):
    monkeypatch.setattr(sound_file, "_HELD_VALUES", 1000)
    constant = write_sound(tmp_path / "a.mp3", 10, 8000, bitrate_mode="CONSTANT", compression_level=0.5)
    path, peaks = remuxed(constant, tmp_path / "b.mp3", write_xing="0", id3v2_version="0"), []
    piece = path.read_bytes()
    for seconds in (120, 1200):
        path.write_bytes(piece * (seconds // 10))
        tracemalloc.start()
        assert stretch(path, 16000, (seconds - 5) * 16000, 64000).shape == (1, 64000)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 2**21  # two of its blocks, where the file's samples take 38 MB


def joined(path):
    path.write_bytes(b"".join(write_sound(path, 1, seed=seed).read_bytes() for seed in (0, 1)))


def not_finite(path):
    soundfile.write(path, np.array([0, np.nan]), 16000, "FLOAT")


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("a.wav", lambda path: write_sound(path, 0), "no samples"),
        ("a.wav", lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "git lfs pull"),
        ("a.mp3", lambda path: path.write_text("#EXTM3U\nother.mp3\n"), "a playlist"),
        ("a.m4a", lambda path: path.write_bytes(b"\0\0\0\x20ftypM4A " + bytes(99)), "cannot decode AAC"),
        ("a.flac", lambda path: flac_claiming(path, 2**36 - 1), "above the limit of 24"),
        ("a.wav", lambda path: write_sound(path, 0.001, 10**6), "above the limit of 768,000"),
        ("a.wav", lambda path: write_sound(path, 100, 1), "a factor of 256"),
        ("a.ogg", joined, "several streams in a row"),
        ("a.mp3", joined, "of which soundfile reads only 1.0"),
        ("a.wav", not_finite, "NaN"),
    ],
)
def test_a_bad_file_says_what_is_wrong(tmp_path, name, write, message):
    write(tmp_path / name)
    with pytest.raises(DataError, match=f"{name}: .*{message}"):
        stretch(tmp_path / name, 16000)

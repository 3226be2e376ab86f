"""Frames of a video file are those of a plain decode from its start, and a bad file is named."""

import io
import struct

import av
import numpy as np
import pytest
from PIL import Image

from gpufeed.errors import DataError
from gpufeed.io.video import frames as frames_module
from gpufeed.io.video.container import MAX_PIXELS
from gpufeed.io.video.frames import read_frames
from gpufeed.io.video.index import read_index
from tests.support.videos import X264, copy_packets, numbers_of, picture, plain_decode, write_video

OPEN_GROUPS = {"x264-params": f"{X264}:open-gop=1"}
UNEVEN = np.cumsum(np.random.default_rng(0).integers(1, 9, 24))
X265 = "keyint=8:bframes=3:b-adapt=0:open-gop=1:temporal-layers=3:log-level=none:pools=none"
KINDS = {
    "b_frames.mp4": {},
    "b_frames.mkv": {},
    "b_frames.avi": {},
    "b_frames.flv": {},
    "b_frames.ts": {},
    "open_groups.mp4": {"options": OPEN_GROUPS},
    "open_groups.mkv": {"options": OPEN_GROUPS},
    "variable_rate.mp4": {"times": UNEVEN},
    "variable_rate.mkv": {"times": UNEVEN},
    "late_start.mp4": {"times": range(100, 124)},
    "late_start.mkv": {"times": range(100, 124)},
    "fragments.mp4": {"muxing": {"movflags": "frag_keyframe+empty_moov"}},
    "interlaced.ts": {"options": {"x264-params": f"{X264}:interlaced=1"}},
    "full_range.mp4": {"color_range": 2},
    "hevc.mp4": {"codec": "libx265", "options": {"x265-params": X265}, "size": (64, 64)},
    "vp8.webm": {"codec": "libvpx", "gop_size": 8},
    "vp9.webm": {"codec": "libvpx-vp9", "gop_size": 8, "options": {"cpu-used": "8"}},
    "mpeg4.avi": {"codec": "mpeg4", "gop_size": 8, "max_b_frames": 2},
    "mpeg4.mp4": {"codec": "mpeg4", "gop_size": 8},
    "mpeg2.ts": {"codec": "mpeg2video", "gop_size": 8, "max_b_frames": 2},
    "mjpeg.avi": {"codec": "mjpeg", "pix_fmt": "yuvj420p"},
    "wmv2.wmv": {"codec": "wmv2", "gop_size": 8},
    "animation.gif": {"codec": "gif", "pix_fmt": "rgb8"},
}


def index_of(path, max_pixels=MAX_PIXELS):
    with open(path, "rb") as file:
        return read_index(file, path.name, max_pixels)


def frames_of(path, numbers=None, index=None):
    index = index or index_of(path)
    numbers = np.arange(len(index.times) - 1) if numbers is None else numbers
    with open(path, "rb") as file:
        return np.stack(list(read_frames(file, path.name, index, np.asarray(numbers), MAX_PIXELS)))


def assert_every_clip_is_plain(path, step=1):
    plain, index = plain_decode(path), index_of(path)
    assert len(index.times) - 1 == len(plain)
    for first in range(0, len(plain), step):
        numbers = np.arange(first, len(plain), (1, 2, 11)[first % 3])[:3]
        assert np.array_equal(frames_of(path, numbers, index), plain[numbers]), numbers
    return plain


@pytest.fixture
def never_from_the_start(monkeypatch):
    monkeypatch.setattr(frames_module, "decoded", None)


@pytest.mark.parametrize("name", KINDS)
def test_clips_from_every_first_frame_equal_a_plain_decode(name, tmp_path, never_from_the_start):
    plain = assert_every_clip_is_plain(write_video(tmp_path / name, **KINDS[name]))
    assert numbers_of(plain).tolist() == list(range(24))


@pytest.mark.parametrize(("name", "kind"), [("a.h264", {}), ("a.mpg", KINDS["mpeg2.ts"])])
def test_formats_in_which_seeks_go_astray_are_exact_too(name, kind, tmp_path):
    assert numbers_of(assert_every_clip_is_plain(write_video(tmp_path / name, **kind))).tolist() == list(range(24))


def test_real_recordings_equal_a_plain_decode(real_data, never_from_the_start):
    names = "av1_video.mkv", "bird.mkv", "bt601_full_range.mp4", "h264_10bits.mp4", "h265_video.mp4"
    for name in names:
        assert_every_clip_is_plain(real_data / "video" / name, step=29)


def shifted(packets, frames):
    for packet in packets:
        ticks = int(frames / 25 / packet.time_base)
        packet.pts, packet.dts = packet.pts + ticks, packet.dts + ticks
    return packets


def in_decoding_order(packets):
    for packet in shifted(packets, 2):
        packet.pts = packet.dts
    return packets


def test_frames_that_an_edit_list_hides_do_not_count(tmp_path):
    path = copy_packets(write_video(tmp_path / "a.mp4"), tmp_path / "b.mp4", lambda packets: shifted(packets, -5))
    with av.open(path) as container:
        assert container.streams.video[0].frames == 24
    assert numbers_of(assert_every_clip_is_plain(path)).tolist() == list(range(5, 24))


def test_times_in_the_order_of_decoding_do_not_shuffle_the_frames(tmp_path):
    path = copy_packets(write_video(tmp_path / "a.mp4"), tmp_path / "b.mp4", in_decoding_order)
    assert numbers_of(assert_every_clip_is_plain(path)).tolist() == list(range(24))


def test_a_recording_that_starts_inside_an_open_group_has_the_frames_that_decode(tmp_path):
    whole = write_video(tmp_path / "a.mp4", options={"x264-params": f"{X264}:open-gop=1:keyint=10"})
    path = copy_packets(whole, tmp_path / "b.mkv", lambda packets: packets[3:])
    assert numbers_of(assert_every_clip_is_plain(path)).tolist() == list(range(10, 24))


def test_keyframes_that_only_begin_a_refresh_give_no_wrong_frame(tmp_path):
    options = {"x264-params": "keyint=8:intra-refresh=1:bframes=0:scenecut=0"}
    assert_every_clip_is_plain(write_video(tmp_path / "a.mp4", options=options))


@pytest.mark.parametrize("tags", [{"color_range": 2}, {"colorspace": 1}, {"color_range": 2, "colorspace": 1}, {}])
def test_colours_are_those_that_were_encoded(tags, tmp_path):
    path = write_video(tmp_path / "a.mp4", 1, options={"qp": "0"}, pix_fmt="yuv444p", **tags)
    assert np.abs(frames_of(path)[0] - picture(0).astype(int)).max() <= 2


def test_only_the_packets_that_a_clip_needs_are_decoded(tmp_path):
    """The pictures of all other groups are wiped out."""
    path = write_video(tmp_path / "a.mp4", 40)
    plain, index, data = plain_decode(path), index_of(path), bytearray(path.read_bytes())
    with av.open(path) as container:
        packets = [one for one in container.demux(video=0) if one.size]
    for packet in packets[:8] + packets[9:24] + packets[29:]:
        data[packet.pos : packet.pos + packet.size] = bytes(packet.size)
    path.write_bytes(data)
    assert np.array_equal(frames_of(path, [8, 25, 28], index), plain[[8, 25, 28]])
    with pytest.raises(DataError, match=r"a\.mp4: the video is damaged"):
        frames_of(path, [12], index)


def test_a_stretch_holds_the_frames_that_appear_in_it(tmp_path):
    index = index_of(write_video(tmp_path / "a.mkv", times=[50, 51, 52, 60, 75, 76]))
    assert index.between(0, np.inf, "a") == range(6)
    assert index.between(0.04, 0.4, "a") == range(1, 3)
    assert index.between(0.4, 9, "a") == range(3, 6)
    assert index.between(0.5, 0.6, "a") == range(3, 4)
    with pytest.raises(DataError, match=r"a: its row starts at 1\.08 s, but the video ends at 1\.08 s"):
        index.between(1.08, 2, "a")


@pytest.mark.parametrize(
    ("name", "muxing"),
    [
        ("a.mp4", None),
        ("a.mp4", {"movflags": "faststart"}),
        ("a.mp4", {"movflags": "frag_keyframe+empty_moov"}),
        ("a.mkv", None),
        ("a.avi", None),
    ],
)
def test_a_cut_file_is_refused(name, muxing, tmp_path):
    path = write_video(tmp_path / name, muxing=muxing)
    with av.open(path) as container:
        end = [one.pos for one in container.demux(video=0)][13]
    path.write_bytes(path.read_bytes()[:end])
    with pytest.raises(DataError, match=f"{name}: the video is damaged or cut short"):
        index_of(path)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("a.ts", {}),
        ("a.m2ts", {}),
        ("a.flv", {}),
        ("live.mkv", {"muxing": {"live": "1"}}),
        ("a.gif", KINDS["animation.gif"]),
        ("a.wmv", KINDS["wmv2.wmv"]),
        ("a.ogv", {"codec": "libvpx"}),
    ],
)
def test_a_file_that_ends_inside_one_of_its_parts_is_refused(name, kind, tmp_path):
    whole = (path := write_video(tmp_path / name, **kind)).read_bytes()
    assert len(frames_of(path)) == 24
    for size in (len(whole) - 9, len(whole) * 4 // 5 + 1):
        path.write_bytes(whole[:size])
        with pytest.raises(DataError, match=f"{name}: the video is damaged or cut short"):
            index_of(path)
    path.write_bytes(whole + bytes(300))
    assert len(frames_of(path)) == 24


def test_a_gif_of_pillows_is_whole(tmp_path):
    first, *others = (Image.fromarray(picture(number)) for number in range(5))
    first.save(tmp_path / "a.gif", append_images=others, loop=0, duration=40, comment="a comment")
    assert numbers_of(frames_of(tmp_path / "a.gif")).tolist() == list(range(5))


def test_a_file_that_was_written_live_or_has_a_trailer_is_whole(tmp_path):
    assert len(frames_of(write_video(tmp_path / "a.mkv", muxing={"live": "1"}))) == 24
    path = write_video(tmp_path / "a.mp4")
    path.write_bytes(path.read_bytes() + b"what a phone appends")
    assert len(frames_of(path)) == 24


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "the file is empty"), (b"some words " * 99, "not a video in any format"), (b"%PDF-1", "this is a PDF")],
)
def test_what_is_no_video_is_named(content, message):
    with pytest.raises(DataError, match=rf"a\.mp4: {message}"):
        read_index(io.BytesIO(content), "a.mp4", MAX_PIXELS)


def test_a_file_of_sound_alone_has_no_video_stream(tmp_path):
    with av.open(tmp_path / "a.mp4", "w") as container:
        stream = container.add_stream("aac", 8000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 2048), np.float32), "fltp", "mono")
        frame.sample_rate = 8000
        container.mux([*stream.encode(frame), *stream.encode()])
    with pytest.raises(DataError, match=r"a\.mp4: it has no video stream"):
        index_of(tmp_path / "a.mp4")


def test_a_header_that_claims_huge_frames_is_refused(tmp_path):
    path = write_video(tmp_path / "a.mp4", 2)
    data = bytearray(path.read_bytes())
    struct.pack_into(">HH", data, data.rindex(b"avc1") + 28, 15000, 12000)
    path.write_bytes(data)
    with pytest.raises(DataError, match="frames of 15000×12000 pixels, above the limit of 67,108,864"):
        index_of(path)


def test_frames_above_the_limit_are_refused_where_no_header_tells_their_size(tmp_path):
    with pytest.raises(DataError, match=r"a\.h264: .*max_pixels"):
        index_of(write_video(tmp_path / "a.h264", 2), max_pixels=1000)


@pytest.mark.parametrize("extension", [".mp4", ".m3u8", ".ffconcat"])
@pytest.mark.parametrize(
    "playlist",
    [
        "ffconcat version 1.0\nfile other.ts\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nother.ts\n#EXT-X-ENDLIST\n",
    ],
)
def test_a_playlist_does_not_lead_to_the_file_that_it_names(playlist, extension, tmp_path):
    write_video(tmp_path / "other.ts")
    (path := tmp_path / f"a{extension}").write_text(playlist)
    if extension == (".m3u8" if "M3U" in playlist else ".mp4"):  # FFmpeg by itself follows it
        assert len(plain_decode(path)) == 24
    with pytest.raises(DataError, match="this is a playlist, not a video"):
        index_of(path)


def test_a_playlist_does_not_lead_to_the_server_that_it_names(web, tmp_path):
    write_video(tmp_path / "other.ts")
    playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{web.publish()}/other.ts\n#EXT-X-ENDLIST\n"
    (path := tmp_path / "a.m3u8").write_text(playlist)
    with pytest.raises(DataError, match="this is a playlist"):
        index_of(path)
    assert not web.requests


@pytest.mark.parametrize("name", ["tagged.avi", "tagged.mkv", "tagged.mp4"])
def test_tags_that_are_not_utf_8_do_no_harm(tmp_path, name):
    expected = plain_decode(path := write_video(tmp_path / name, 4))
    file = io.BytesIO(path.read_bytes().replace(b"Lavf", "Café".encode("latin-1")))
    assert file.getvalue() != path.read_bytes()
    frames = read_frames(file, name, read_index(file, name, MAX_PIXELS), np.arange(4), MAX_PIXELS)
    assert np.array_equal(list(frames), expected)

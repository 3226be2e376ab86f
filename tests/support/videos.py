"""Videos with numbered frames, and a plain decode of them."""

from fractions import Fraction

import av
import numpy as np

#: Fixed groups of 8 frames, with B-frames that refer to each other.
X264 = "keyint=8:min-keyint=8:scenecut=0:bframes=3:b-adapt=0:b-pyramid=normal"


def picture(number, height=48, width=64):
    """Its top row of 8 blocks shows its number in binary. Below are moving colours that no turn leaves alike."""
    y, x = np.mgrid[:height, :width]
    pixels = np.stack([(x * 3 + number * 5) % 256, y * 255 // height, (x + y * 2 + number) % 256], axis=2)
    pixels[:8] = 255 * (number >> (np.arange(width) * 8 // width) & 1)[:, None]
    return pixels.astype(np.uint8)


def numbers_of(frames):
    """The numbers on (..., H, W, C) pixels."""
    frames = np.asarray(frames)
    width = frames.shape[-2]
    return ((frames[..., 3, width // 16 :: width // 8, 1] > 127) << np.arange(8)).sum(axis=-1)


def write_video(
    path, count=24, size=(48, 64), *, codec="libx264", options=None, times=None, first=0, muxing=None, turn=None, **tags
):
    """`times` are in 25ths of a second. `turn` is for `set_display_rotation`, and `tags` are set on the encoder."""
    if options is None and codec == "libx264":
        options = {"x264-params": X264, "preset": "veryfast"}
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", options=muxing) as container:
        stream = container.add_stream(codec, 25, options)
        (stream.height, stream.width), stream.pix_fmt, stream.thread_count = size, "yuv420p", 1
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)
        if turn:
            stream.set_display_rotation(*turn)
        colours = {"dst_color_range": tags.get("color_range"), "dst_colorspace": tags.get("colorspace")}
        for number, time in enumerate(range(count) if times is None else times):
            frame = av.VideoFrame.from_ndarray(picture(first + number, *size))
            frame = frame.reformat(format=stream.pix_fmt, threads=1, **colours)
            frame.pts, frame.time_base = int(time), Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def plain_decode(path):
    """All frames as (T, H, W, C), as they are stored."""
    with av.open(str(path)) as container:
        container.streams.video[0].thread_count = 1
        return np.stack([frame.to_ndarray(format="rgb24", threads=1) for frame in container.decode(video=0)])


def copy_packets(source, target, change, muxing=None):
    """Copy a video without decoding it. `change` gets the list of its packets, and gives those to write."""
    with av.open(str(source)) as given, av.open(str(target), "w", options=muxing) as made:
        stream = made.add_stream_from_template(given.streams.video[0])
        for packet in change([one for one in given.demux(video=0) if one.size]):
            packet.stream = stream
            made.mux(packet)
    return target


def numbers_in(video):
    """The numbers on a uint8 tensor of (..., C, H, W), as lists."""
    return numbers_of(video.movedim(-3, -1)).tolist()

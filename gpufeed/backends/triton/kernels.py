"""The two kernels. All threads of a program work on one sample, so no branch on the table makes them diverge."""

import triton
import triton.language as tl

from gpufeed.backends.triton.fields import OPERATION_WORDS, PASS_WORDS, at, code, in_operation
from gpufeed.backends.triton.operations import across_channels, erased, level, luma, on_channel
from gpufeed.backends.triton.readers import bordered, filtered, mixed, nearest, resample, sharpened
from gpufeed.backends.triton.warps import warp_interpolated, warp_places


@triton.jit
def _as_bfloat16(value: tl.tensor) -> tl.tensor:
    """Rounded beforehand, because the interpreter's cast truncates."""
    bits = value.to(tl.int32, bitcast=True)
    return tl.where(
        value == value, ((bits + 0x7FFF + ((bits >> 16) & 1)) & -0x10000).to(tl.float32, bitcast=True), value
    )


@triton.jit
def _own_pass(passes: tl.tensor, first: tl.int32, end: tl.int32, each: tl.int32) -> tl.tuple:
    """The pass that this program works on, and the program's place among those of the pass."""
    starts, apart = passes.to(tl.pointer_type(tl.int64)) + at("first_program"), PASS_WORDS // 2
    program, number = tl.load(starts + first.to(tl.int64) * apart) + tl.program_id(0), first
    if each > 0:
        number += tl.program_id(0) // each
    else:  # a binary search
        while end - number > 1:
            middle = (number + end) // 2
            before = tl.load(starts + middle.to(tl.int64) * apart) <= program
            number, end = tl.where(before, middle, number), tl.where(before, end, middle)
    block = program - tl.load(starts + number.to(tl.int64) * apart)
    return passes + number.to(tl.int64) * PASS_WORDS, block.to(tl.int32)


@triton.jit(do_not_specialize=["first", "end", "each"])
def run_passes(
    passes: tl.tensor,
    operations: tl.tensor,
    constants: tl.tensor,
    fills: tl.tensor,
    first: tl.int32,
    end: tl.int32,
    each: tl.int32,
    reads: tl.constexpr,
    writes: tl.constexpr,
    drawn: tl.constexpr,
    size: tl.constexpr,
    layout: tl.constexpr,
) -> None:
    """A program makes `size` pixels of three planes of one pass, from `first` to before `end`.

    `each` is the number of programs that every pass has, or 0 if they differ.
    """
    row, block = _own_pass(passes, first, end, each)
    height, width = tl.load(row + at("out_y")), tl.load(row + at("out_x"))
    start, channel, channels = block * size, 3 * tl.program_id(1), tl.load(row + at("out_channels"))
    if channel >= channels:
        return
    computes: tl.constexpr = reads == tl.uint8 or reads == tl.float32
    kind: tl.constexpr = tl.float32 if computes else reads
    longs, pixels = row.to(tl.pointer_type(tl.int64)), start + tl.arange(0, size)
    wanted, pixels = pixels < height * width, tl.minimum(pixels, height * width - 1)
    y = pixels // width
    x = pixels - y * width

    # The frame.
    u = tl.load(row + at("origin_y")) + tl.load(row + at("step_y")) * y
    v = tl.load(row + at("origin_x")) + tl.load(row + at("step_x")) * x
    border, fill, filled = tl.load(row + at("border")), fills + tl.load(row + at("fill")), y < 0
    if border != code("Border.NONE"):
        low_y, low_x = tl.load(row + at("low_y")), tl.load(row + at("low_x"))
        inner_u = low_y + bordered(u - low_y, tl.load(row + at("extent_y")), border)
        inner_v = low_x + bordered(v - low_x, tl.load(row + at("extent_x")), border)
        filled = (border == code("Border.CONSTANT")) & ((inner_u != u) | (inner_v != v))
        u, v = inner_u, inner_v

    # The reader. Planes that the image lacks repeat its last, and are not stored.
    last, reader, apart = (
        tl.load(row + at("channels")) - 1,
        tl.load(row + at("reader")),
        tl.load(longs + at("strides_c")),
    )
    second, third = tl.minimum(channel + 1, last), tl.minimum(channel + 2, last)
    source = tl.load(longs + at("source")).to(tl.pointer_type(reads)) + tl.load(longs + at("offset"))
    red, green, blue = source + channel * apart, source + second * apart, source + third * apart
    turns_nearest = (reader == code("Reader.WARP")) & (tl.load(row + at("mode")) == code("Edge.NEAREST"))
    r = tl.full((size,), 0, kind)
    g, b = r, r
    if (reader <= code("Reader.PICK")) | (reader == code("Reader.MIX")) | turns_nearest:
        if reader == code("Reader.PICK"):
            picks = constants + tl.load(row + at("at"))
            columns = picks + tl.load(row.to(tl.pointer_type(tl.float32)) + at("numbers_0")).to(tl.int32)
            u, v = tl.load(picks + u).to(tl.int32), tl.load(columns + v).to(tl.int32)
        if turns_nearest:
            further = constants + tl.load(row + at("at"))
            from_y, from_x = warp_places(row, further, y, x)
            to_y, to_x, own = (
                nearest(from_y).to(tl.int32),
                nearest(from_x).to(tl.int32),
                tl.load(further + 3).to(tl.int32),
            )
            u, v = bordered(to_y, tl.load(row + at("size_y")), own), bordered(to_x, tl.load(row + at("size_x")), own)
            filled = (own == code("Border.CONSTANT")) & ((u != to_y) | (v != to_x))
        place = u * tl.load(longs + at("strides_y")) + v * tl.load(longs + at("strides_x"))
        r, g, b = tl.load(red + place).to(kind), tl.load(green + place).to(kind), tl.load(blue + place).to(kind)
        if computes:  # noqa: SIM102
            if reader == code("Reader.MIX"):
                r, g, b = (
                    mixed(row, r, red + place, y, x),
                    mixed(row, g, green + place, y, x),
                    mixed(row, b, blue + place, y, x),
                )
    elif computes:
        if reader == code("Reader.RESAMPLE"):
            r, g, b = resample(row, red, green, blue, u, v)
        elif reader == code("Reader.WARP"):
            paints = tl.load(fill + channel).to(kind), tl.load(fill + second).to(kind), tl.load(fill + third).to(kind)
            r, g, b = warp_interpolated(row, constants + tl.load(row + at("at")), (red, green, blue), y, x, paints)
        elif reader == code("Reader.FILTER"):
            r, g, b = filtered(row, (red, green, blue), y, x, constants, False)
        elif reader == code("Reader.EXACT_FILTER"):
            r, g, b = filtered(row, (red, green, blue), y, x, constants, True)
        else:
            r, g, b = sharpened(row, red, y, x), sharpened(row, green, y, x), sharpened(row, blue, y, x)
    if (border == code("Border.CONSTANT")) | turns_nearest:
        r = tl.where(filled, tl.load(fill + channel).to(kind), r)
        g = tl.where(filled, tl.load(fill + second).to(kind), g)
        b = tl.where(filled, tl.load(fill + third).to(kind), b)

    number, end_operation = tl.load(row + at("first_operation")), tl.load(row + at("end_operation"))
    while number < end_operation:
        operation = operations + number.to(tl.int64) * OPERATION_WORDS
        which = tl.load(operation + in_operation("code"))
        if computes:
            if (which >= code("Operation.SATURATE")) & (which <= code("Operation.GRAY")):
                r, g, b = across_channels(operation, r, g, b)
            else:
                r = on_channel(operation, constants, r, channel, y, x, height, width, drawn)
                g = on_channel(operation, constants, g, channel + 1, y, x, height, width, drawn)
                b = on_channel(operation, constants, b, channel + 2, y, x, height, width, drawn)
        else:  # a wide mask, which has one paint for all its planes
            inside, paint = (
                erased(operation, y, x),
                tl.load(constants + tl.load(operation + in_operation("at"))).to(kind),
            )
            r, g, b = tl.where(inside, paint, r), tl.where(inside, paint, g), tl.where(inside, paint, b)
        number += 1

    if writes == tl.bfloat16:
        r, g, b = _as_bfloat16(r), _as_bfloat16(g), _as_bfloat16(b)
    interleaved = tl.load(row + at("interleaved")) != 0
    gap = tl.load(row + at("row_gap"))
    plane = tl.where(interleaved, 1, height * (width + gap) + tl.load(row + at("plane_gap"))).to(tl.int64)
    target = tl.load(longs + at("target")).to(tl.pointer_type(writes)) + channel * plane
    target += (pixels + y * gap).to(tl.int64) * tl.where(interleaved, channels, 1)
    tl.store(target, r.to(writes), wanted)
    tl.store(target + plane, g.to(writes), wanted & (channel + 1 < channels))
    tl.store(target + 2 * plane, b.to(writes), wanted & (channel + 2 < channels))


@triton.jit(do_not_specialize=["first"])
def measure(
    passes: tl.tensor,
    operations: tl.tensor,
    constants: tl.tensor,
    first: tl.int32,
    reads: tl.constexpr,
    size: tl.constexpr,
    layout: tl.constexpr,
) -> None:
    """A program goes through one plane of one pass's source. It uses no atomics, so its sums are the same each time."""
    row, channel = passes + (first + tl.program_id(0)).to(tl.int64) * PASS_WORDS, tl.program_id(1)
    what, channels = tl.load(row + at("measure")), tl.load(row + at("channels"))
    if channel >= tl.where(what == code("Measure.MEAN"), 1, channels):
        return
    longs, width = row.to(tl.pointer_type(tl.int64)), tl.load(row + at("size_x"))
    count, apart = tl.load(row + at("size_y")) * width, tl.load(longs + at("strides_c"))
    down, across = tl.load(longs + at("strides_y")), tl.load(longs + at("strides_x"))
    plane = tl.load(longs + at("source")).to(tl.pointer_type(reads)) + tl.load(longs + at("offset")) + channel * apart
    operation = operations + tl.load(row + at("first_operation")).to(tl.int64) * OPERATION_WORDS
    floats, terms = operation.to(tl.pointer_type(tl.float32)), constants + tl.load(operation + in_operation("at"))
    white, sums, counts = (
        tl.load(floats + in_operation("white")),
        tl.full((size,), 0.0, tl.float32),
        tl.full((256,), 0, tl.int32),
    )
    lows = sums + tl.load(plane).to(tl.float32)
    highs, start, rounding = lows, 0, tl.load(floats + in_operation("numbers_3"))
    while start < count:
        pixels = start + tl.arange(0, size)
        wanted, pixels = pixels < count, tl.minimum(pixels, count - 1)
        pointers = plane + (pixels // width * down + pixels % width * across)
        value = tl.load(pointers).to(tl.float32)
        if what == code("Measure.MEAN"):
            if channels > 1:
                green, blue = tl.load(pointers + apart).to(tl.float32), tl.load(pointers + 2 * apart).to(tl.float32)
                value = luma(value, green, blue, white, rounding)
            sums += tl.where(wanted, value, 0.0)
        elif what == code("Measure.RANGE"):
            lows, highs = tl.minimum(lows, value), tl.maximum(highs, value)
        else:  # the places beyond the image count as level 0, and are taken off below
            counts += tl.histogram(tl.where(wanted, level(value, white), 0), 256)
        start += size

    if what == code("Measure.MEAN"):
        mean = tl.div_rn(tl.sum(sums), count.to(tl.float32))
        tl.store(floats + in_operation("numbers_1"), tl.where(rounding > 0.0, tl.floor(mean + rounding), mean))
    elif what == code("Measure.RANGE"):
        lowest = tl.min(lows)
        spread = (tl.max(highs) - lowest) * tl.div_rn(1.0, white)
        tl.store(terms + channel, tl.where(spread == 0.0, 0.0, lowest))
        tl.store(terms + channels + channel, tl.where(spread == 0.0, 1.0, spread))
    else:  # Pillow's curve for equalising, in which the brightest level's pixels do not count
        levels = tl.arange(0, 256)
        counts -= tl.where(levels == 0, start - count, 0)
        below = tl.cumsum(counts, 0) - counts
        step = tl.max(tl.where(counts > 0, below, 0)) // 255
        curve = tl.where(step > 0, tl.minimum((below + step // 2) // tl.maximum(step, 1), 255), levels).to(tl.float32)
        tl.store(terms + 256 * channel + levels, tl.where(white > 1.0, curve, curve * (1.0 / 255.0)))

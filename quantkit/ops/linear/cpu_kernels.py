"""The matmul and the dequantization for CPUs, in LLVM's portable vectors, on the stored layout.

An item of work is one row of lines, which holds R channels. A line is read as 32 words: each
channel has 32 / R of them, and each word 8 codes, or 4 at 8 bits. Two planes are first put
together into such words. All arithmetic is in float32.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from itertools import cycle

import torch

from quantkit.runtime.cpu import Function, compile_kernel
from quantkit.schemes import PER_CHANNEL, Scheme
from quantkit.schemes.layout import LINE_INPUTS

_WEIGHT = "items", "grain", "codes", "scales", "extra", "n", "groups", "lines"
_WORDS = 32
_AHEAD_BYTES = 2048  # a CPU's own prefetcher stops at the end of each page
_TABLE_LANES = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8  # of one permute
_LANES = f"<{_WORDS} x float>"
_STORED = {torch.float32: "float", torch.bfloat16: "i16", torch.float16: "i16", torch.uint8: "i8"}


def staged_per_line(scheme: Scheme) -> int:
    """Floats that `matmul` stages for 64 inputs: those, and their sum for each word."""
    return LINE_INPUTS + _WORDS // scheme.channels_per_line


@functools.cache
def matmul(
    scheme: Scheme, scales: torch.dtype, dtype: torch.dtype, tile: int, has_bias: bool
) -> Callable[..., None]:
    """y [m, n] from x [m, 64 * lines], `tile` rows at a time.

    No code is moved. The inputs are staged in the codes' order instead, and divided by their
    code's place value, so that a code takes a mask, a conversion and a multiply-add.
    """
    arguments = *_WEIGHT, "x", "staged", "bias", "y", "m"
    inputs, r, stride = _inputs_by_place(scheme), scheme.channels_per_line, staged_per_line(scheme)
    words, element = _WORDS // r, _STORED[dtype]
    # A code at the top of its word is shifted down, as its place would make the word negative.
    width, shifts = _places(scheme)
    values = [1 if scheme.table or shift + width == 32 else 1 << shift for shift in shifts]
    some, integers = f"<{words} x float>", f"<{_WORDS} x i32>"

    prepare = f = Function("prepare", arguments)
    with f.loop(0, f.index(f["m"], f["lines"], 0)) as line:
        at = f.address("x", element, f.index(line, LINE_INPUTS, 0))
        x = _widened(f, f.load(f"<{LINE_INPUTS} x {element}>", at), LINE_INPUTS, dtype)
        parts = [_picked(f, x, LINE_INPUTS, "float", each) for each in inputs]
        total = functools.reduce(lambda a, b: f(f"fadd {some} {a}, {b}"), parts)
        for place, (part, value) in enumerate([*zip(parts, values, strict=True), (total, -1)]):
            part = f(f"fdiv {some} {part}, splat (float {float(value)})")
            f.store(some, part, f.address("staged", "float", f.index(line, stride, place * words)))

    f = Function("work", arguments)
    with f.loop("%begin", "%end") as item, f.loop(0, f["m"], tile) as first:
        channels = [f.below(f.index(item, r, n), f["n"]) for n in range(r)]
        rows = [f.below(f.index(first, 1, n), f["m"]) for n in range(tile)]
        sums = [f.variable(_LANES, "zeroinitializer") for _ in rows]
        with f.loop(0, f["lines"]) as line:
            at = f.address("codes", "i8", f.index(item, f["lines"], line, scheme.line_bytes, 0))
            for offset in range(0, scheme.line_bytes, 64):
                f.prefetch(at, _AHEAD_BYTES + offset)
            stored, factors = _line(f, scheme, at), []
            for vector, shift, value in zip(cycle(stored), shifts, values):
                field = f(f"lshr {integers} {vector}, splat (i32 {shift * (value == 1)})")
                if not scheme.table:
                    field = f(f"and {integers} {field}, splat (i32 {((1 << width) - 1) * value})")
                factors.append(_levels(f, scheme, field, _WORDS))
            # Where a group is shorter than a chunk, the places of a word have different scales.
            groups = [each[0] // scheme.group_width(LINE_INPUTS) for each in inputs]
            for group in dict.fromkeys(groups):
                places = [place for place, own in enumerate(groups) if own == group]
                lanes = [(channel, k) for channel in channels for k in inputs[places[0]]]
                scale, zero = _scale_and_zero(f, scheme, scales, line, lanes)
                terms = [(place, factors[place]) for place in places]
                terms += [] if scheme.table else [(len(shifts), zero)]
                for row, total in zip(rows, sums, strict=True):
                    start, sum_ = f.index(row, f["lines"], line, stride, 0), "splat (float -0.0)"
                    for place, factor in terms:
                        x = f.load(some, f.address("staged", "float", f.index(place, words, start)))
                        x = _picked(f, x, words, "float", [*range(words)] * r)
                        sum_ = _multiply_add(f, factor, x, sum_)
                    f.store(_LANES, _multiply_add(f, sum_, scale, f.load(_LANES, total)), total)
        for row, total in zip(rows, sums, strict=True):
            for number in reversed(range(r)):  # a channel past the end must not write last
                own = range(number * words, (number + 1) * words)
                addends = _picked(f, f.load(_LANES, total), _WORDS, "float", own)
                y = f(f"call reassoc float @llvm.vector.reduce.fadd(float 0.0, {some} {addends})")
                y = f(f"bitcast float {y} to <1 x float>")
                if has_bias:
                    bias = f.load(f"<1 x {element}>", f.address("bias", element, channels[number]))
                    y = f(f"fadd <1 x float> {y}, {_widened(f, bias, 1, dtype)}")
                at = f.address("y", element, f.index(row, f["n"], channels[number]))
                f.store(f"<1 x {element}>", _narrowed(f, y, 1, dtype), at)
    return compile_kernel(prepare, f, len(arguments))


@functools.cache
def dequantize(scheme: Scheme, scales: torch.dtype, dtype: torch.dtype) -> Callable[..., None]:
    """The items from `first` on, as `out` [items * R, 64 * lines]."""
    arguments, r, count = (*_WEIGHT, "out", "first"), scheme.channels_per_line, LINE_INPUTS
    integers, floats = f"<{count} x i32>", f"<{count} x float>"

    f = Function("work", arguments)
    with f.loop("%begin", "%end") as item, f.loop(0, r) as number, f.loop(0, f["lines"]) as line:
        source = f.index(f["first"], 1, item)
        channel = f.below(f.index(source, r, number), f["n"])
        at, codes = f.index(source, f["lines"], line, scheme.line_bytes // 4, 0), "zeroinitializer"
        for start, width in scheme.planes.items():
            words, homes = 2 * width, _homes(scheme, start)
            own = f.address("codes", "i32", f.index(number, words, f.index(8 * start, 1, at)))
            stored = f.load(f"<{words} x i32>", own)
            stored = _picked(f, stored, words, "i32", [home // 32 for home in homes])
            stored = f(f"lshr {integers} {stored}, {_constants(home % 32 for home in homes)}")
            stored = f(f"and {integers} {stored}, splat (i32 {(1 << width) - 1})")
            codes = f(
                f"or {integers} {codes}, {f(f'shl {integers} {stored}, splat (i32 {start})')}"
            )
        scale, zero = _scale_and_zero(f, scheme, scales, line, [(channel, k) for k in range(count)])
        levels = _levels(f, scheme, codes, count)
        levels = levels if scheme.table else f(f"fsub {floats} {levels}, {zero}")
        values = _narrowed(f, f(f"fmul {floats} {levels}, {scale}"), count, dtype)
        at = f.address("out", _STORED[dtype], f.index(item, r, number, f["lines"], line, count, 0))
        f.store(f"<{count} x {_STORED[dtype]}>", values, at)
    return compile_kernel(Function("prepare", arguments), f, len(arguments))


def _homes(scheme: Scheme, start: int) -> list[int]:
    """Where each of a channel's 64 inputs is in the plane that has its bit `start`, in bits."""
    ones = torch.eye(LINE_INPUTS, dtype=torch.uint8, device="cpu")[:, None] << start
    words = scheme.pack(ones).view(torch.int32).flatten(1)[:, 8 * start :]
    bits = words[:, : 2 * scheme.planes[start], None] >> torch.arange(32, device="cpu") & 1
    return bits.flatten(1).argmax(1).tolist()


def _inputs_by_place(scheme: Scheme) -> list[list[int]]:
    """For each place in a word, the input that each of a channel's words holds there."""
    width = 16 // scheme.channels_per_line
    in_order = sorted(range(LINE_INPUTS), key=_homes(Scheme.of(width), 0).__getitem__)
    return [in_order[place :: 32 // width] for place in range(32 // width)]


def _places(scheme: Scheme) -> tuple[int, list[int]]:
    """The width of a code in the words of `_line`, and the bit at which each place starts."""
    if len(scheme.planes) == 1:
        return scheme.bits, [*range(0, 32, scheme.bits)]
    return 8, [place // 2 * 8 for place in range(8)]


def _line(f: Function, scheme: Scheme, at: str) -> list[str]:
    """A line's 32 words. Two planes make two vectors of bytes, for the even and odd places."""
    count, integers = scheme.line_bytes // 4, f"<{_WORDS} x i32>"
    stored = f.load(f"<{count} x i32>", at)
    if len(scheme.planes) == 1:
        return [stored]
    halves = ["zeroinitializer"] * 2
    for start, width in scheme.planes.items():
        plane = _picked(
            f, stored, count, "i32", (8 * start + w * width // 4 for w in range(_WORDS))
        )
        for odd, half in enumerate(halves):
            shifts = _constants(4 * odd + w * width % 4 for w in range(_WORDS))
            field = f(f"lshr {integers} {plane}, {shifts}")
            field = f(f"and {integers} {field}, splat (i32 {0x01010101 * ((1 << width) - 1)})")
            field = f(f"shl {integers} {field}, splat (i32 {start})")
            halves[odd] = f(f"or {integers} {half}, {field}")
    return halves


def _levels(f: Function, scheme: Scheme, codes: str, count: int) -> str:
    """Codes as floats, or the levels of their low four bits if those are uneven."""
    if not scheme.table:
        return f(f"sitofp <{count} x i32> {codes} to <{count} x float>")
    size, pieces = _TABLE_LANES, []
    integers, floats = f"<{size} x i32>", f"<{size} x float>"
    for first in range(0, count, size):
        some = _picked(f, codes, count, "i32", range(first, first + size))
        places = f(f"and {integers} {some}, splat (i32 {size - 1})")
        found = [_permuted(f, scheme.table[at : at + size], places) for at in range(0, 16, size)]
        if len(found) == 2:
            is_upper = f(
                f"icmp slt {integers} {f(f'shl {integers} {some}, splat (i32 28)')}, splat (i32 0)"
            )
            found = [
                f(f"select <{size} x i1> {is_upper}, {floats} {found[1]}, {floats} {found[0]}")
            ]
        pieces += found
    while len(pieces) > 1:
        kind, mask = f"<{size} x float>", f"<{2 * size} x i32> {_constants(range(2 * size))}"
        pairs, size = zip(pieces[::2], pieces[1::2], strict=True), 2 * size
        pieces = [f(f"shufflevector {kind} {a}, {kind} {b}, {mask}") for a, b in pairs]
    return pieces[0]


def _permuted(f: Function, table: Sequence[float], places: str) -> str:
    """A lane at a time, which LLVM turns into one permute where the CPU has it."""
    kind, result = f"<{len(table)} x float>", "poison"
    entries = f"<{', '.join(f'float {float(entry)}' for entry in table)}>"
    for lane in range(len(table)):
        place = f(f"extractelement <{len(table)} x i32> {places}, i32 {lane}")
        entry = f(f"extractelement {kind} {entries}, i32 {place}")
        result = f(f"insertelement {kind} {result}, float {entry}, i32 {lane}")
    return result


def _scale_and_zero(
    f: Function, scheme: Scheme, dtype: torch.dtype, line: str, lanes: Sequence[tuple[str, int]]
) -> tuple[str, str]:
    """Vectors for lanes that each hold a channel and an input of this line."""
    size = 1 << 62 if scheme.group_size == PER_CHANNEL else scheme.group_size
    groups = [(channel, k // size) for channel, k in lanes]
    distinct, first = (
        list(dict.fromkeys(groups)),
        f(f"udiv i64 {f.index(line, LINE_INPUTS, 0)}, {size}"),
    )
    first = "0" if scheme.group_size == PER_CHANNEL else first
    within = {n: f.below(f.index(first, 1, n), f["groups"]) if n else first for _, n in distinct}

    count, floats = len(distinct), f"<{len(distinct)} x float>"

    def gathered(argument: str, stored: torch.dtype, per_channel: bool = False) -> str:
        vector, element = "poison", _STORED[stored]
        for number, (channel, group) in enumerate(distinct):
            index = channel if per_channel else f.index(channel, f["groups"], within[group])
            value = f"{element} {f.load(element, f.address(argument, element, index))}"
            vector = f(f"insertelement <{count} x {element}> {vector}, {value}, i32 {number}")
        return vector

    def spread(vector: str) -> str:
        return _picked(f, vector, count, "float", map(distinct.index, groups))

    scale, zero = gathered("scales", dtype), f"splat (float {float(scheme.midpoint)})"
    if scheme.scale_fields:  # its fields move to float32's places, whose bias is larger
        (exponent, mantissa), integers = scheme.scale_fields, f"<{count} x i32>"
        bits = f(f"zext <{count} x i8> {scale} to {integers}")
        bits = f(f"shl {integers} {bits}, splat (i32 {23 - mantissa})")
        scale = f(f"bitcast {integers} {bits} to {floats}")
        scale = f(f"fmul {floats} {scale}, splat (float {2 ** (128 - 2 ** (exponent - 1))}.0)")
    else:
        scale = _widened(f, scale, count, dtype)
    if scheme.has_tensor_scale:
        whole = gathered("extra", torch.float32, per_channel=True)
        divides = f(f"fcmp olt {floats} {whole}, zeroinitializer")
        quotient = f(f"fdiv {floats} {scale}, {f(f'fneg {floats} {whole}')}")
        product = f(f"fmul {floats} {scale}, {whole}")
        scale = f(f"select <{count} x i1> {divides}, {floats} {quotient}, {floats} {product}")
    if scheme.zero_point:
        zero = spread(_widened(f, gathered("extra", torch.uint8), count, torch.uint8))
    return spread(scale), zero


def _constants(numbers: Iterable[int]) -> str:
    return f"<{', '.join(f'i32 {number}' for number in numbers)}>"


def _picked(f: Function, vector: str, count: int, element: str, lanes: Iterable[int]) -> str:
    kind, chosen = f"<{count} x {element}>", list(lanes)
    mask = f"<{len(chosen)} x i32> {_constants(chosen)}"
    return f(f"shufflevector {kind} {vector}, {kind} poison, {mask}")


def _multiply_add(f: Function, a: str, b: str, c: str) -> str:
    return f(f"call {_LANES} @llvm.fmuladd({_LANES} {a}, {_LANES} {b}, {_LANES} {c})")


def _widened(f: Function, vector: str, count: int, dtype: torch.dtype) -> str:
    """By integer arithmetic, since an older CPU has no instructions for 16-bit floats."""
    integers, floats = f"<{count} x i32>", f"<{count} x float>"
    if dtype == torch.float32:
        return vector
    if dtype == torch.uint8:
        return f(f"uitofp <{count} x i8> {vector} to {floats}")
    bits = f(f"shl {integers} {f(f'zext <{count} x i16> {vector} to {integers}')}, splat (i32 16)")
    if dtype == torch.bfloat16:
        return f(f"bitcast {integers} {bits} to {floats}")
    # float16's fields move to float32's places, where the exponent's bias is 112 larger.
    bits = f(
        f"and {integers} {f(f'ashr {integers} {bits}, splat (i32 3)')}, splat (i32 {0x8FFFE000})"
    )
    return f(
        f"fmul {floats} {f(f'bitcast {integers} {bits} to {floats}')}, splat (float {2**112}.0)"
    )


def _narrowed(f: Function, vector: str, count: int, dtype: torch.dtype) -> str:
    """To float32, or to the nearest bfloat16 with ties to even. A quiet NaN stays one."""
    if dtype == torch.float32:
        return vector
    integers = f"<{count} x i32>"
    bits = f(f"bitcast <{count} x float> {vector} to {integers}")
    is_odd = f(f"and {integers} {f(f'lshr {integers} {bits}, splat (i32 16)')}, splat (i32 1)")
    bits = f(f"add {integers} {f(f'add {integers} {bits}, splat (i32 32767)')}, {is_odd}")
    return f(f"trunc {integers} {f(f'lshr {integers} {bits}, splat (i32 16)')} to <{count} x i16>")

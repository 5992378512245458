"""The matmul and the dequantization for CPUs, in LLVM's portable vectors, on the stored layout.

An item of work is one row of lines, which holds R channels. A line is read as 32 words: each
channel has 32 / R of them, and each word 32 / bits codes. All arithmetic is in float32.
"""

import functools
from collections.abc import Callable, Iterable, Sequence

import torch

from quantkit.runtime.cpu import Function, compile_kernel
from quantkit.schemes import PER_CHANNEL, Scheme
from quantkit.schemes.layout import LINE_INPUTS

_WEIGHT = "items", "grain", "codes", "scales", "zeros", "n", "groups", "lines"
_WORDS = 32
_AHEAD_BYTES = 2048  # a CPU's own prefetcher stops at the end of each page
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
    words, mask, element = _WORDS // r, (1 << scheme.bits) - 1, _STORED[dtype]
    shifts = [place * scheme.bits for place in range(len(inputs))]
    values, some = [1 << shift for shift in shifts[:-1]] + [1], f"<{words} x float>"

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
            at = f.address("codes", "i32", f.index(item, f["lines"], line, _WORDS, 0))
            for offset in (0, 64):
                f.prefetch(at, _AHEAD_BYTES + offset)
            stored = f.load(integers := f"<{_WORDS} x i32>", at)
            firsts = [(channel, start) for channel in channels for start in inputs[0]]
            scale, zero = _scale_and_zero(f, scheme, scales, line, firsts)
            # The top code is shifted down, as its place would make the word negative.
            fields = [f(f"and {integers} {stored}, splat (i32 {mask << s})") for s in shifts[:-1]]
            fields.append(f(f"lshr {integers} {stored}, splat (i32 {shifts[-1]})"))
            factors = [*(f(f"sitofp {integers} {field} to {_LANES}") for field in fields), zero]
            for row, total in zip(rows, sums, strict=True):
                start, products = f.index(row, f["lines"], line, stride, 0), "splat (float -0.0)"
                for place, factor in enumerate(factors):
                    x = f.load(some, f.address("staged", "float", f.index(place, words, start)))
                    x = _picked(f, x, words, "float", [*range(words)] * r)
                    products = _multiply_add(f, factor, x, products)
                f.store(_LANES, _multiply_add(f, products, scale, f.load(_LANES, total)), total)
        for row, total in zip(rows, sums, strict=True):
            for number in reversed(range(r)):  # a channel past the end must not write last
                own = range(number * words, (number + 1) * words)
                lanes = _picked(f, f.load(_LANES, total), _WORDS, "float", own)
                y = f(f"call reassoc float @llvm.vector.reduce.fadd(float 0.0, {some} {lanes})")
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
    inputs, words = _inputs_by_place(scheme), _WORDS // r
    homes = sorted(
        (k, word, place) for place, each in enumerate(inputs) for word, k in enumerate(each)
    )
    shifts = ", ".join(f"i32 {place * scheme.bits}" for _, _, place in homes)
    integers, floats = f"<{count} x i32>", f"<{count} x float>"

    f = Function("work", arguments)
    with f.loop("%begin", "%end") as item, f.loop(0, r) as number, f.loop(0, f["lines"]) as line:
        source = f.index(f["first"], 1, item)
        channel = f.below(f.index(source, r, number), f["n"])
        at = f.address("codes", "i32", f.index(source, f["lines"], line, r, number, words, 0))
        stored = _picked(f, f.load(f"<{words} x i32>", at), words, "i32", [h[1] for h in homes])
        stored = f(f"lshr {integers} {stored}, <{shifts}>")
        codes = f(f"and {integers} {stored}, splat (i32 {(1 << scheme.bits) - 1})")
        scale, zero = _scale_and_zero(f, scheme, scales, line, [(channel, k) for k in range(count)])
        levels = f(f"fsub {floats} {f(f'sitofp {integers} {codes} to {floats}')}, {zero}")
        values = _narrowed(f, f(f"fmul {floats} {levels}, {scale}"), count, dtype)
        at = f.address("out", _STORED[dtype], f.index(item, r, number, f["lines"], line, count, 0))
        f.store(f"<{count} x {_STORED[dtype]}>", values, at)
    return compile_kernel(Function("prepare", arguments), f, len(arguments))


def _inputs_by_place(scheme: Scheme) -> list[list[int]]:
    """For each place in a word, the input that each of a channel's words holds there."""
    ones = torch.eye(LINE_INPUTS, dtype=torch.uint8, device="cpu")[:, None]
    words = scheme.pack(ones).view(torch.int32).flatten(1)[:, : _WORDS // scheme.channels_per_line]
    return [(words >> s & 1).argmax(0).tolist() for s in range(0, 32, scheme.bits)]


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

    def gathered(argument: str, stored: torch.dtype) -> str:
        vector, element, count = "poison", _STORED[stored], len(distinct)
        for number, (channel, group) in enumerate(distinct):
            at = f.address(argument, element, f.index(channel, f["groups"], within[group]))
            value = f"{element} {f.load(element, at)}"
            vector = f(f"insertelement <{count} x {element}> {vector}, {value}, i32 {number}")
        return _picked(
            f, _widened(f, vector, count, stored), count, "float", map(distinct.index, groups)
        )

    midpoint = f"splat (float {float(scheme.midpoint)})"
    return gathered("scales", dtype), gathered(
        "zeros", torch.uint8
    ) if scheme.zero_point else midpoint


def _picked(f: Function, vector: str, count: int, element: str, lanes: Iterable[int]) -> str:
    kind, chosen = f"<{count} x {element}>", [f"i32 {lane}" for lane in lanes]
    mask = f"<{len(chosen)} x i32> <{', '.join(chosen)}>"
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

"""Convolutions, pools and resizing, alone and in the blocks that passes and routines merge."""

import math

import numpy as np

from fuzzing.growth import extent, maker, partner, replaced, sizes
from fuzzing.makers.elementwise import activated, either_way, scale_and_shift
from fuzzing.oracle import need
from fuzzing.tensors import is_fixed

SPATIAL = (3, 3, 4, 4, 4, 4, 4, 4, 5)
MOST_MULTIPLICATIONS = 4e7


def random_window(g, x, can_dilate=True):
    count = x.rank - 2

    def per_axis(*options):
        return [g.choice(options)] * count if g.chance(0.6) else g.choices(options, k=count)

    kernel = per_axis(1, 2, 3, 3, 3, 4, 5, 7) if count < 3 else per_axis(1, 2, 3)
    if count < 3 and g.chance(0.12):
        kernel = g.sample([g.one_of(6, 7, 9, 11, 16, 35), 1][:count], count)
    window = {"kernel_shape": kernel, "strides": g.maybe(per_axis(1, 2, 2, 3))}
    if g.chance(0.15):  # Onnxruntime ignores dilations when it pads by itself.
        return window | {"auto_pad": g.one_of("SAME_UPPER", "SAME_LOWER", "VALID")}
    pads = g.one_of(None, *[[k // 2 for k in kernel] * 2] * 2, [g.randrange(k) for k in kernel * 2])
    return window | {"pads": pads, "dilations": g.maybe(per_axis(1, 2, 3), 0.25 * can_dilate)}


def centred(x, size, stride=1):
    count = x.rank - 2
    return {"kernel_shape": [size] * count, "pads": [size // 2] * 2 * count, "strides": [stride] * count}


def convolve(g, x, width, window, group=1):
    shape = (width, x.shape[1] // group, *window["kernel_shape"])
    need(math.prod(shape) * max(array[:, :1].size for array in x.arrays) <= MOST_MULTIPLICATIONS)
    weights, bias = g.weight(*shape, terms=math.prod(shape[1:])), g.maybe(g.weight(width), 0.7)
    return g.Conv(x, weights, B=bias, group=group, **window | {"kernel_shape": g.maybe(shape[2:], 0.8)})


def divisor(g, number):
    return g.choice([n for n in range(1, number + 1) if number % n == 0] or [1])


def zero_padded(g, x):
    margins = [[g.chance(0.04), g.chance(0.04), *g.choices(range(3), k=x.rank - 2)] for _ in range(2)]
    return g.Pad(x, pads=[*map(int, margins[0] + margins[1])], constant_value=g.one_of(None, None, None, 0.0, 0.5))


@maker(3, SPATIAL, fixed=(1,))
def convolution(g, x):
    x = zero_padded(g, x) if g.chance(0.15) else scale_and_shift(g, x) if g.chance(0.1) else x
    need(is_fixed(x.shape[1]))
    group = divisor(g, x.shape[1]) if g.chance(0.3) else 1
    width = x.shape[1] if group > 1 and g.chance(0.5) else group * g.width(max(2, 130 // group))
    return activated(g, convolve(g, x, width, random_window(g, x), group))


@maker(2.5, SPATIAL, fixed=(1,))
def pointwise(g, x):
    return activated(g, convolve(g, x, g.width(), centred(x, 1, g.one_of(1, 1, 1, 2))))


@maker(1, (3, 3, 4), fixed=(1,))
def convolution_of_stride_one(g, x):
    return activated(g, convolve(g, x, g.width(130), random_window(g, x) | {"strides": None}))


@maker(2, (4,), fixed=(1,))
def three_by_three(g, x):
    y = activated(g, convolve(g, x, g.width(130), centred(x, 3) | ({"pads": None} if g.chance(0.2) else {})))
    halving = {"kernel_shape": [2, 2], "strides": [2, 2], "ceil_mode": g.maybe(1, 0.2)}
    return g.MaxPool(y, **halving) if y.rank == 4 and fits(y, halving) and g.chance(0.3) else y


@maker(3, SPATIAL, fixed=(1,))
def depthwise(g, x):
    need(x.shape[1])
    window = random_window(g, x) if g.chance(0.5) else centred(x, g.one_of(3, 3, 5), g.one_of(1, 2))
    return activated(g, convolve(g, x, x.shape[1] * g.one_of(1, 1, 1, 1, 2), window, x.shape[1]))


@maker(1.5, SPATIAL, fixed=(1,))
def transposed_convolution(g, x):
    window, group = random_window(g, x), divisor(g, x.shape[1]) if g.chance(0.25) else 1
    if g.chance(0.3):
        window = dict.fromkeys(("kernel_shape", "strides"), [g.one_of(2, 2, 3)] * (x.rank - 2))
    elif window["strides"] and "auto_pad" not in window:
        window["output_padding"] = g.maybe([*map(g.randrange, window["strides"])])
    # Onnxruntime makes the result smaller than the specification does where such a window leaves gaps.
    need("auto_pad" not in window or all(k >= s for k, s in zip(window["kernel_shape"], window["strides"] or ())))
    width, taps = g.width(max(2, 70 // group)), math.prod(window["kernel_shape"])
    need(width * taps * max(array.size for array in x.arrays) <= MOST_MULTIPLICATIONS / 4)
    weights = g.weight(x.shape[1], width, *window["kernel_shape"], terms=x.shape[1] * taps // group)
    return activated(g, g.ConvTranspose(x, weights, B=g.maybe(g.weight(width * group)), group=group, **window))


@maker(2.5, SPATIAL)
def pool(g, x):
    x = zero_padded(g, x) if g.chance(0.15) else x
    window = random_window(g, x)
    if "auto_pad" not in window:
        window["ceil_mode"] = g.maybe(1, 0.3)
    else:  # Onnxruntime shifts windows that leave gaps by a negative padding.
        need(all(k >= s for k, s in zip(window["kernel_shape"], window["strides"] or ())))
    need(fits(x, window))
    if g.chance(0.5):
        return g.MaxPool(x, results=2 if x.is_exact and g.chance(0.1) else 1, **window)
    return g.AveragePool(x, count_include_pad=g.maybe(1), **window)


def fits(x, window):
    """Whether each axis holds a whole window, and no window only padding. Onnxruntime does not insist on that."""
    count, kernel = x.rank - 2, np.array(window["kernel_shape"])
    gaps = np.array(window.get("dilations") or [1] * count)
    reach = (kernel - 1) * gaps + 1
    pads = np.reshape(window.get("pads") or [0] * 2 * count, (2, count)).sum(0)
    pads = reach - 1 if window.get("auto_pad", "").startswith("SAME") else pads
    return all(((array.shape[2:] + pads >= reach) & (array.shape[2:] >= gaps)).all() for array in x.arrays)


@maker(1, SPATIAL)
def global_pool(g, x):
    y = g.op(g.one_of("GlobalAveragePool", "GlobalAveragePool", "GlobalMaxPool"), x)
    return g.Flatten(y) if g.chance(0.3) else y


@maker(1.5, (2, *SPATIAL), fixed=(1,))
def channel_norm(g, x):
    channels = x.shape[1]
    scale, shift, epsilon = g.weight(channels), g.weight(channels), g.maybe(1e-2)
    variance = g.rng.uniform(0.3, 2, channels)
    return g.one_of(
        *[lambda: g.BatchNormalization(x, scale, shift, g.weight(channels), variance, epsilon=epsilon)] * 2,
        lambda: g.InstanceNormalization(x, scale, shift, epsilon=epsilon),
        lambda: g.GroupNormalization(x, scale, shift, num_groups=divisor(g, channels), epsilon=epsilon),
        lambda: spelled_group_norm(g, x),
    )()


def spelled_group_norm(g, x):
    groups = divisor(g, x.shape[1])
    y = g.InstanceNormalization(g.Reshape(x, shape=[0, groups, -1]), np.ones(groups), np.zeros(groups))
    return scale_and_shift(g, g.Reshape(y, g.Shape(x)))


@maker(2, (3, 4, 4, 4, 4, 4, 5))
def resize(g, x):
    mode, count = g.one_of("nearest", "nearest", "linear", "linear", "cubic"), x.rank - 2
    factors = [g.one_of(2.0, 2.0, 3.0, 4.0)] * count if g.chance(0.5) else g.choices([0.5, 1.0, 1.5, 2.0], k=count)
    if g.opset < 11:
        need(mode != "cubic")
        return g.op("Upsample" if g.opset < 10 else "Resize", x, scales=[1.0, 1.0, *factors], mode=mode)
    coordinates = g.one_of(None, "asymmetric", "asymmetric", "align_corners", "pytorch_half_pixel")
    coordinates = "half_pixel_symmetric" if g.opset >= 19 and g.chance(0.1) else coordinates
    options = {"mode": mode, "coordinate_transformation_mode": coordinates}
    if mode == "nearest":  # Only whole factors put ties where float32 finds them exactly.
        need(coordinates != "align_corners" and 1.5 not in factors)
        options["nearest_mode"] = g.one_of(None, "floor", "floor", "ceil", "round_prefer_ceil")
    elif mode == "cubic":
        options |= {"cubic_coeff_a": g.maybe(-0.5), "exclude_outside": g.maybe(1, 0.3)}
    options["roi"] = g.constant([], np.float32) if g.opset < 13 else None
    if g.chance(0.6):
        return activated(g, g.Resize(x, scales=[1.0, 1.0, *factors], **options))
    scaled = [extent(g, x, 2 + axis) * math.ceil(factor) for axis, factor in enumerate(factors)]
    wanted = scaled if mode == "nearest" or g.chance(0.4) else [g.randint(1, 20) for _ in factors]
    wanted = sizes(g, g.Slice(g.Shape(x), starts=[0], ends=[2]), *wanted)
    return g.Resize(x, scales=g.constant([], np.float32) if g.opset < 13 else None, sizes=wanted, **options)


@maker(0.4, (4,), fixed=(1,), since=13)
def convolution_after_upsampling(g, x):
    options = g.one_of({}, {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"})
    y = g.Resize(x, scales=[1.0, 1.0, *g.choices([2.0, 4.0, 4.0, 5.0, 8.0], k=2)], mode="nearest", **options)
    if g.chance(0.5):
        y = g.Concat(*g.sample([y, g.input(replaced(y.shape, 1, g.width(9)))], 2), axis=1)
    return convolve(g, y, g.width(24), centred(y, 3))


@maker(0.7, (4,), fixed=(1,))
def inverted_residual(g, x):
    wide = g.width(72)
    y = g.Relu(convolve(g, x, wide, centred(x, 1)))
    y = activated(g, convolve(g, y, wide, centred(x, g.one_of(3, 5), g.one_of(1, 1, 2)), wide))
    y = convolve(g, y, x.shape[1], centred(x, 1))
    return y + x if y.shape == x.shape else y


@maker(1.5, (4,), fixed=(1,))
def layers_by_lines(g, x):
    """A run of layers that can be computed depth first, and that is widest inside."""
    y = activated(g, convolve(g, x, min(x.shape[1] + g.width(24), 72), centred(x, 3 if x.shape[1] < 9 else 1)))
    for _ in range(g.randint(1, 2)):
        need(y.rank == 4 and is_fixed(y.shape[1]))
        y = g.one_of(depthwise, depthwise, pool, resize, transposed_convolution)(g, y)
    need(y.rank == 4 and is_fixed(y.shape[1]))
    return convolve(g, y, g.width(17), centred(y, 1)) if g.chance(0.6) else y


@maker(0.5, (3, 4, 4, 4), fixed=(1,))
def squeeze_and_excite(g, x):
    if g.chance(0.5):
        x = convolve(g, x, g.width(), centred(x, 1))
    gate = g.Sigmoid(convolve(g, g.GlobalAveragePool(x), x.shape[1], centred(x, 1)))
    y = either_way(g, "Mul", x, gate)
    return pointwise(g, y) if g.chance(0.5) else y


@maker(1, (4,), fixed=(1,))
def dense_block(g, x):
    """Concats that extend each other, of parts that can be produced in place."""
    parts, joined = [x], x
    for _ in range(g.randint(1, 2)):
        parts.append(
            g.one_of(pointwise, depthwise, activated, lambda g, x: partner(g, x.shape, broadcasts=0))(g, joined)
        )
        joined = g.Concat(*parts, axis=1)
    return joined


@maker(0.8, (4, 4, 5), since=16, is_smooth=False)
def grid_sample(g, x):
    names = ("bilinear", "nearest", "bicubic") if g.opset < 20 else ("linear", "nearest", "cubic")
    grid = g.input([x.shape[0], *[g.size(4)] * (x.rank - 4), g.size(9), g.size(20), x.rank - 2], style="normal")
    padding = g.one_of(None, "border", "reflection")
    return g.GridSample(x, grid, mode=g.one_of(None, *names), padding_mode=padding, align_corners=g.maybe(1))

"""Convolution, pooling, resampling and normalisation layers, forward and backward, in float32."""

from functools import partial

import numpy as np

from . import Case

SMALL, LARGE = (16, 16, 8, 8), (16, 64, 56, 56)

# A layer with `c` as its input's channels, and then its small and its large input.
LAYERS = {
    "conv_3x3": ("Conv2d(c, c, 3, padding=1)", SMALL, LARGE),
    "conv_3x3_deep": ("Conv2d(c, c, 3, padding=1)", (4, 128, 4, 4), (16, 512, 7, 7)),
    "conv_5x5_valid": ("Conv2d(c, 2 * c, 5)", (16, 6, 14, 14), (64, 32, 28, 28)),
    "conv_1x1": ("Conv2d(c, 2 * c, 1)", SMALL, LARGE),
    "conv_strided": ("Conv2d(c, 2 * c, 3, 2, 1)", SMALL, LARGE),
    "conv_dilated": ("Conv2d(c, c, 3, padding=2, dilation=2)", SMALL, LARGE),
    "conv_grouped": ("Conv2d(c, c, 3, padding=1, groups=4)", SMALL, LARGE),
    "conv_depthwise": ("Conv2d(c, c, 3, padding=1, groups=c)", SMALL, LARGE),
    "conv_depthwise_strided": ("Conv2d(c, c, 3, 2, 1, groups=c)", SMALL, LARGE),
    "conv_from_grey": ("Conv2d(c, 32, 3, padding=1)", (16, 1, 8, 8), (128, 1, 28, 28)),
    "conv_from_rgb": ("Conv2d(c, 64, 7, 2, 3)", (4, 3, 32, 32), (8, 3, 224, 224)),
    "conv_to_rgb": ("Conv2d(c, 3, 3, padding=1)", SMALL, LARGE),
    "conv_patches": ("Conv2d(c, 192, 16, 16)", (2, 3, 32, 32), (8, 3, 224, 224)),
    "conv1d": ("Conv1d(c, c, 5, padding=2)", (8, 16, 32), (16, 128, 1000)),
    "conv3d": ("Conv3d(c, c, 3, padding=1)", (2, 8, 6, 6, 6), (2, 32, 24, 24, 24)),
    "conv_transpose": ("ConvTranspose2d(c, c // 2, 4, 2, 1)", SMALL, (16, 128, 28, 28)),
    "max_pool": ("MaxPool2d(2)", SMALL, LARGE),
    "max_pool_overlapping": ("MaxPool2d(3, 2, 1)", SMALL, LARGE),
    "max_pool1d": ("MaxPool1d(2)", (8, 16, 32), (16, 128, 1000)),
    "avg_pool": ("AvgPool2d(2)", SMALL, LARGE),
    "avg_pool_overlapping": ("AvgPool2d(3, 1, 1)", SMALL, LARGE),
    "adaptive_avg_pool": ("AdaptiveAvgPool2d(5)", SMALL, LARGE),
    "adaptive_max_pool": ("AdaptiveMaxPool2d(5)", SMALL, LARGE),
    "global_avg_pool": ("AdaptiveAvgPool2d(1)", SMALL, LARGE),
    "global_max_pool": ("AdaptiveMaxPool2d(1)", SMALL, LARGE),
    "zero_pad": ("ZeroPad2d(2)", SMALL, LARGE),
    "reflection_pad": ("ReflectionPad2d(2)", SMALL, LARGE),
    "replication_pad": ("ReplicationPad2d(2)", SMALL, LARGE),
    "circular_pad": ("CircularPad2d(2)", SMALL, LARGE),
    "unfold": ("Unfold(3, padding=1)", SMALL, (4, 32, 56, 56)),
    "upsample_nearest": ("Upsample(scale_factor=2)", SMALL, (16, 64, 28, 28)),
    "upsample_bilinear": ("Upsample(scale_factor=2, mode='bilinear')", SMALL, (16, 64, 28, 28)),
    "upsample_bicubic": ("Upsample(scale_factor=2, mode='bicubic')", SMALL, (16, 64, 28, 28)),
    "pixel_shuffle": ("PixelShuffle(2)", SMALL, LARGE),
    "batch_norm": ("BatchNorm2d(c)", SMALL, LARGE),
    "batch_norm_eval": ("BatchNorm2d(c).eval()", SMALL, LARGE),
    "batch_norm1d": ("BatchNorm1d(c)", (32, 64), (2048, 1024)),
    "group_norm": ("GroupNorm(8, c)", SMALL, LARGE),
    "instance_norm": ("InstanceNorm2d(c, affine=True)", SMALL, LARGE),
    "rms_norm": ("RMSNorm(c)", (32, 64), (2048, 1024)),
}


def layer(expression, shape, with_backward, xp, device="cpu"):
    rng = np.random.default_rng(0)

    def normal(size):
        return xp.from_numpy(rng.standard_normal(tuple(size), "float32")).to(device)

    module = eval(f"nn.{expression}", {"nn": xp.nn, "c": shape[1]}).to(device)
    for parameter in module.parameters():
        parameter.detach().copy_(normal(parameter.shape) / 8)
    x = normal(shape)
    if not with_backward:
        module.requires_grad_(False)
        return lambda: module(x)
    g, leaves = normal(module(x).shape), [x.requires_grad_(), *module.parameters()]
    return lambda: xp.autograd.grad(module(x), leaves, g)


CASES: dict[str, Case] = {
    f"{name}/{passes}/{size}": partial(layer, expression, shape, passes == "both")
    for name, (expression, *shapes) in LAYERS.items()
    for size, shape in zip(("small", "large"), shapes)
    for passes in ("forward", "both")
}

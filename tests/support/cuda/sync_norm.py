"""The five operators behind torch's `SyncBatchNorm`, which exist for CUDA only."""

import torch


def _channels(values, like):
    return values.view(1, -1, *[1] * (like.ndim - 2))


def _other_axes(images):
    return [0, *range(2, images.ndim)]


def batch_norm_stats(images, eps):
    variance, mean = torch.var_mean(images.float(), _other_axes(images), correction=0)
    return mean, (variance + eps).rsqrt()


def batch_norm_gather_stats_with_counts(images, means, invstds, running_mean, running_var, momentum, eps, counts):
    total = counts.sum()
    shares = counts[:, None] / total
    mean = (shares * means).sum(0)
    variance = (shares * (invstds**-2 - eps + (means - mean) ** 2)).sum(0)
    if running_mean is not None:
        running_mean.lerp_(mean, momentum)
        running_var.lerp_(variance * total / (total - 1), momentum)
    return mean, (variance + eps).rsqrt()


def batch_norm_elemt(images, weight, bias, mean, invstd, eps):
    result = (images - _channels(mean, images)) * _channels(invstd, images)
    if weight is not None:
        result = result * _channels(weight, images) + _channels(bias, images)
    return result.to(images.dtype)


def batch_norm_backward_reduce(gradient, images, mean, invstd, weight, *_):
    plain = gradient.float().sum(_other_axes(images))
    centered = (gradient * (images - _channels(mean, images))).sum(_other_axes(images))
    return plain, centered, centered * invstd, plain.clone()


def batch_norm_backward_elemt(gradient, images, mean, invstd, weight, plain, centered, counts):
    slope = (images - _channels(mean, images)) * _channels(invstd**2 * centered, images)
    gain = invstd if weight is None else invstd * weight
    return ((gradient - (_channels(plain, images) + slope) / counts.sum()) * _channels(gain, images)).to(images.dtype)

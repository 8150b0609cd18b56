"""Probing real libraries within their documented ranges: python benchmarks/libraries.py [NAME...]

It needs torchvision, kornia, torchmetrics and MONAI. Each hit is checked by a plain call.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable, Iterator
from importlib.metadata import version
from typing import Any

import kornia
import monai.losses as monai
import torch
import torch.distributions as d
import torchmetrics.functional as metrics
import torchvision.ops as ops
from latent_cases import fails

import whynan

Input = tuple[Any, tuple[float, float] | None]
Trial = tuple[str, Callable[..., Any], list[Input]]


def real(low: float, high: float, *shape: int) -> Input:
    """An example from the middle half of a range, whose gradient is checked."""
    return (low + (high - low) * (0.25 + torch.rand(shape) / 2)).requires_grad_(), (low, high)


def data(low: float, high: float, *shape: int) -> Input:
    return real(low, high, *shape)[0].detach(), (low, high)


def labels(classes: int, *shape: int) -> Input:
    return torch.randint(classes, shape), (0, classes - 1)


def named(module: Any, names: str, inputs: Callable[[], list[Input]]) -> Iterator[Trial]:
    return ((name, getattr(module, name), inputs()) for name in names.split())


def torchvision_trials() -> Iterator[Trial]:
    def on_boxes(function: Callable[..., Any]) -> Callable[..., Any]:
        """The documented boxes have 0 <= x1 < x2 and 0 <= y1 < y2."""
        return lambda corner, size, other_corner, other_size: function(
            torch.cat([corner, corner + size], 1), torch.cat([other_corner, other_corner + other_size], 1)
        )

    for name in ("box_iou", "generalized_box_iou", "distance_box_iou", "complete_box_iou"):
        for each in (name, f"{name}_loss") if name != "box_iou" else (name,):
            inputs = [real(0, 500, 3, 2), real(0.01, 500, 3, 2), data(0, 500, 3, 2), data(0.01, 500, 3, 2)]
            yield each, on_boxes(getattr(ops, each)), inputs
    yield "sigmoid_focal_loss", ops.sigmoid_focal_loss, [real(-30, 30, 8), data(0, 1, 8)]
    yield (
        "sigmoid_focal_loss(gamma=0.5)",
        lambda inputs, targets: ops.sigmoid_focal_loss(inputs, targets.float(), gamma=0.5),
        [real(-30, 30, 8), labels(2, 8)],
    )
    yield "FrozenBatchNorm2d", ops.FrozenBatchNorm2d(2), [real(-10, 10, 2, 2, 3, 3)]


def torch_trials() -> Iterator[Trial]:
    def positive() -> Input:
        return real(0.01, 20, 4)

    def log_prob(family: Any) -> Callable[..., Any]:
        return lambda value, *parameters: family(*parameters).log_prob(value)

    def divergence(family: Any) -> Callable[..., Any]:
        return lambda p, q: d.kl_divergence(family(p), family(q))

    yield "Normal.log_prob", log_prob(d.Normal), [data(-20, 20, 4), real(-20, 20, 4), positive()]
    yield "Beta.log_prob", log_prob(d.Beta), [data(0, 1, 4), positive(), positive()]
    yield "Gamma.log_prob", log_prob(d.Gamma), [data(0, 50, 4), positive(), positive()]
    yield "Weibull.log_prob", log_prob(d.Weibull), [data(0.01, 50, 4), positive(), positive()]
    yield "Gumbel.log_prob", log_prob(d.Gumbel), [data(-20, 20, 4), real(-20, 20, 4), positive()]
    yield "StudentT.log_prob", log_prob(d.StudentT), [data(-20, 20, 4), positive()]
    yield "VonMises.log_prob", log_prob(d.VonMises), [data(-3, 3, 4), real(-3, 3, 4), real(1e-6, 500, 4)]
    yield "Kumaraswamy.log_prob", log_prob(d.Kumaraswamy), [data(0.01, 0.99, 4), positive(), positive()]
    yield "Poisson.log_prob", log_prob(d.Poisson), [labels(20, 4), real(0, 20, 4)]
    yield "Geometric.log_prob", log_prob(d.Geometric), [labels(20, 4), real(0.01, 1, 4)]
    yield "ContinuousBernoulli.log_prob", log_prob(d.ContinuousBernoulli), [data(0, 1, 4), real(0, 1, 4)]
    yield "Bernoulli.entropy", lambda probs: d.Bernoulli(probs).entropy(), [real(0, 1, 4)]
    yield (
        "Categorical.entropy",
        lambda logits: d.Categorical(logits=logits).entropy(),
        [real(-100, 100, 2, 4)],
    )
    yield "Dirichlet.entropy", lambda concentration: d.Dirichlet(concentration).entropy(), [positive()]
    yield "kl_divergence of Bernoullis", divergence(d.Bernoulli), [real(0, 1, 4), real(0.01, 0.99, 4)]
    yield (
        "kl_divergence of Categoricals",
        divergence(lambda logits: d.Categorical(logits=logits)),
        [real(-60, 60, 2, 4), real(-60, 60, 2, 4)],
    )


def kornia_trials() -> Iterator[Trial]:
    def unit(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda quaternion: function(torch.nn.functional.normalize(quaternion, dim=-1))

    def image() -> list[Input]:
        return [real(0, 1, 1, 3, 2, 2)]

    colours = "rgb_to_hsv rgb_to_hls rgb_to_lab rgb_to_luv rgb_to_linear_rgb linear_rgb_to_rgb"
    yield from named(kornia.color, colours, image)
    rotations = kornia.geometry.conversions
    of_vectors = "axis_angle_to_rotation_matrix axis_angle_to_quaternion quaternion_log_to_exp"
    yield from named(rotations, of_vectors, lambda: [real(-3, 3, 2, 3)])
    for name in ("quaternion_to_axis_angle", "quaternion_exp_to_log"):
        yield name, unit(getattr(rotations, name)), [real(-1, 1, 2, 4)]
    yield "convert_points_from_homogeneous", rotations.convert_points_from_homogeneous, [real(-5, 5, 3, 3)]
    yield "cart2pol", rotations.cart2pol, [real(-5, 5, 4), real(-5, 5, 4)]
    yield "sobel", kornia.filters.sobel, [real(0, 1, 1, 1, 4, 4)]
    for name, option in (("psnr_loss", 1.0), ("ssim_loss", 3)):
        yield (
            name,
            getattr(kornia.losses, name),
            [real(0, 1, 1, 1, 4, 4), data(0, 1, 1, 1, 4, 4), (option, None)],
        )
    yield "dice_loss", kornia.losses.dice_loss, [real(-30, 30, 1, 3, 3, 3), labels(3, 1, 3, 3)]
    yield "js_div_loss_2d", kornia.losses.js_div_loss_2d, [real(0, 1, 1, 1, 2, 2), data(0, 1, 1, 1, 2, 2)]


def torchmetrics_trials() -> Iterator[Trial]:
    of_series = "pearson_corrcoef concordance_corrcoef r2_score explained_variance relative_squared_error"
    yield from named(metrics, of_series, lambda: [real(-5, 5, 6), data(-5, 5, 6)])
    yield "log_cosh_error", metrics.log_cosh_error, [real(-50, 50, 6), data(-50, 50, 6)]
    yield "cosine_similarity", metrics.cosine_similarity, [real(-1, 1, 3, 4), data(-1, 1, 3, 4)]
    yield "kl_divergence", metrics.kl_divergence, [real(0, 1, 2, 4), real(0.01, 1, 2, 4)]
    of_points = "pairwise_euclidean_distance pairwise_manhattan_distance"
    yield from named(metrics, of_points, lambda: [real(-1, 1, 3, 4), data(-1, 1, 2, 4)])
    of_signals = "signal_noise_ratio scale_invariant_signal_distortion_ratio"
    yield from named(metrics.audio, of_signals, lambda: [real(-1, 1, 2, 8), data(-1, 1, 2, 8)])
    of_images = "spectral_angle_mapper"
    yield from named(metrics.image, of_images, lambda: [real(0.01, 1, 1, 3, 2, 2), data(0.01, 1, 1, 3, 2, 2)])


def monai_trials() -> Iterator[Trial]:
    for name in ("DiceLoss", "GeneralizedDiceLoss", "TverskyLoss", "DiceCELoss", "DiceFocalLoss"):
        loss = getattr(monai, name)(to_onehot_y=True, softmax=True)
        yield name, loss, [real(-30, 30, 1, 3, 3, 3), labels(3, 1, 1, 3, 3)]
    yield "FocalLoss", monai.FocalLoss(), [real(-100, 100, 1, 2, 3, 3), data(0, 1, 1, 2, 3, 3)]
    pair = [real(0, 1, 1, 1, 4, 4), data(0, 1, 1, 1, 4, 4)]
    yield "LocalNormalizedCrossCorrelationLoss", monai.LocalNormalizedCrossCorrelationLoss(2), pair
    yield "GlobalMutualInformationLoss", monai.GlobalMutualInformationLoss(), pair
    yield "SSIMLoss", monai.SSIMLoss(2, win_size=3), pair
    yield "ContrastiveLoss", monai.ContrastiveLoss(), [real(-1, 1, 3, 4), real(-1, 1, 3, 4)]
    yield "BarlowTwinsLoss", monai.BarlowTwinsLoss(), [real(-1, 1, 4, 3), real(-1, 1, 4, 3)]


LIBRARIES = {
    "torchvision": torchvision_trials,
    "torch": torch_trials,
    "kornia": kornia_trials,
    "torchmetrics": torchmetrics_trials,
    "monai": monai_trials,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help="libraries or functions; by default all")
    parser.add_argument("--reports", action="store_true", help="print each report")
    options = parser.parse_args()
    for library, trials in LIBRARIES.items():
        torch.manual_seed(0)
        print(f"{library} {version(library)}")
        for name, function, inputs in trials():
            if options.names and not {library, name} & {*options.names}:
                continue
            example, ranges = zip(*inputs, strict=True)
            began = time.monotonic()
            try:
                report = whynan.probe(function, example, ranges=ranges)
                verdict = f"nothing in {report.calls:,} calls"
            except whynan.NonFiniteError as error:
                report, finding = error, error.finding
                verdict = "HIT" if fails(function, error.inputs) else "FALSE ALARM"
                verdict += f": {finding.headline}. {finding.failing_input.text} ({finding.symptom.text})"
            print(f"  {name}, {time.monotonic() - began:.1f} s: {verdict}", flush=True)
            if options.reports:
                print(report, end="\n\n")


if __name__ == "__main__":
    main()

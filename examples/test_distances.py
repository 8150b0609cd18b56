"""A unit test that finds a NaN gradient before any training does: pytest examples/test_distances.py"""

import torch

import whynan


def mean_distance(points):
    first, second = torch.triu_indices(len(points), len(points), 1)
    return (points[first] - points[second]).square().sum(-1).sqrt().mean()


def test_mean_distance_is_finite():
    points = torch.tensor([[0.1, 0.7], [0.4, 0.2], [0.9, 0.5]], requires_grad=True)
    whynan.probe(mean_distance, points, ranges=[(-1, 1)])

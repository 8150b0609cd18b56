"""`probe` on tensors that are on a device."""

import pytest
import torch

import whynan


def test_a_descent_finds_a_pole_and_the_inputs_stay_on_their_device(device):
    def loss(x):
        return torch.nn.functional.dropout(x).sum() + (x.square().sum() - 0.3137).abs().log()

    example = torch.tensor([0.9, 0.8, 0.7]).to(device).requires_grad_()
    generators = torch.get_device_module(example.device)
    before = generators.get_rng_state(example.device)
    with pytest.raises(whynan.NonFiniteError) as caught:
        whynan.probe(loss, example, ranges=[(0, 1)], seconds=60)
    assert (caught.value.finding.origin.op, caught.value.inputs[0].device) == ("log", example.device)
    assert torch.equal(generators.get_rng_state(example.device), before)

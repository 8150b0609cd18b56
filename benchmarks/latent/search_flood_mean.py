"""Mean annual flood under an extreme-value law whose shape is regressed on catchment features."""
import torch


def shape_of(features):
    slope, rainfall, paving = features.unbind(-1)
    return 0.05 + torch.nn.functional.softplus(0.61 * slope + 0.83 * rainfall - 0.37 * paving - 0.94)

def fragile(features, scales):
    shape = shape_of(features)
    gamma = (1 - shape).lgamma().exp()  #@ origin
    return scales * (gamma - 1) / shape

def sound(features, scales):
    shape = shape_of(features).clamp(max=0.95)
    gamma = (1 - shape).lgamma().exp()
    return scales * (gamma - 1) / shape

def example():
    return (torch.rand(4, 3) - 0.5).requires_grad_(), (1 + torch.rand(4)).requires_grad_()

RANGES = [(-1.5, 1.5), (0.1, 10)]

def witness():
    features = torch.zeros(4, 3)
    features[2] = torch.tensor([0.9, 0.937388002, -0.2])
    return features.requires_grad_(), torch.ones(4, requires_grad=True)

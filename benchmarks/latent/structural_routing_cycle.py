"""Cost to reach the gateway, node 0, when each of six nodes forwards to one next hop."""
import torch


def _forwarding(next_hop):
    hop = torch.where(next_hop == torch.arange(1, 7), 0, next_hop)
    return torch.nn.functional.one_hot(hop, 7)[:, 1:].double()

def fragile(link_cost, next_hop):
    system = torch.eye(6, dtype=torch.float64) - _forwarding(next_hop)
    return torch.linalg.solve(system, link_cost)  #@ origin

def sound(link_cost, next_hop):
    system = torch.eye(6, dtype=torch.float64) - 0.999 * _forwarding(next_hop)
    return torch.linalg.solve(system, link_cost)

def example():
    return (1 + torch.rand(6, dtype=torch.float64)).requires_grad_(), torch.tensor([0, 1, 1, 2, 0, 5])

RANGES = [(0.5, 10), (0, 6)]

def witness():
    return torch.ones(6, dtype=torch.float64, requires_grad=True), torch.tensor([0, 3, 4, 2, 0, 5])

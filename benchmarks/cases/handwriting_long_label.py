"""A word with doubled letters needs more frames than its image has."""

# expect: cause=infeasible phase=forward
import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(6, 8)
log_p = model(torch.randn(5, 2, 6)).log_softmax(-1)
words = torch.tensor([[1, 2, 3, 4], [5, 5, 6, 6]])
criterion = nn.CTCLoss()  #@ fix: criterion = nn.CTCLoss(zero_infinity=True)
loss = criterion(log_p, words, (5, 5), (4, 4))  #@ origin
loss.backward()
print("finite:", all(bool(t.isfinite().all()) for t in [model.weight.grad]))

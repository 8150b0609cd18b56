"""A dataset that a spawned DataLoader worker can import."""

import torch


class Clips(torch.utils.data.Dataset):
    def __init__(self, silent=None):
        self.silent = silent

    def __len__(self):
        return 12

    def __getitem__(self, index):
        clip = torch.full((3,), float(index != self.silent))
        return clip / clip.max()  # origin

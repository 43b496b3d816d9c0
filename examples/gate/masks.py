import torch


def make_mask(size):
    return torch.full((size, size), -torch.inf).triu(1)

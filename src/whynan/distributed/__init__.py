"""Coordinate the ranks of a torch.distributed job: which made a bad value, and which prints the report."""

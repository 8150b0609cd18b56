"""Agreeing between the processes of a torch.distributed job: who made a value, and who says so."""

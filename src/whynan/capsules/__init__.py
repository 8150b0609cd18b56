"""Capsules: a failure saved so that it can be reproduced without the user's code or dataset."""

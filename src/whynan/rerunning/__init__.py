"""Running a script again in a process of its own, for `whynan fix` and `--rerun`."""

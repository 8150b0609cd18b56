"""The training runs of benchmarks/spikes.py."""

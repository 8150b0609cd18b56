"""The models and training settings of benchmarks/divergence.py."""

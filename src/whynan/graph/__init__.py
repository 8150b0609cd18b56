"""Recorded calls, and running them again with changed operands.

`Graph` links calls by the tensors that they pass on, and `Interpreter` is the only code that reruns one.
A rerun differs from the recorded run by a transform of each node: changed arguments, `widened` to
float64, or tracked by a `Differentiation`. `subsampled` cuts a graph's tensors down beforehand.
"""

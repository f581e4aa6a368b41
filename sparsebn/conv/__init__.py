"""Sparse convolution on the CPU: enough to run conv, norm, ReLU, conv without a framework."""

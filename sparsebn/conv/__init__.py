"""Sparse convolution on the CPU.

`geometry` describes a convolution, `pairing` finds its pairs of rows and `kernel_map` keeps them.
`products` does the arithmetic, both for `convolution`, the NumPy face, and for `sparsebn.spconv`.
"""

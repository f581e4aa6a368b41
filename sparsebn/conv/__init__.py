"""Sparse convolution on the CPU.

`geometry` describes a convolution, `pairing` finds its pairs of rows and `kernel_map` keeps them.
`products` and `finishing` do the arithmetic, both for `convolution`, which is the NumPy face, and
for `sparsebn.spconv`.
"""

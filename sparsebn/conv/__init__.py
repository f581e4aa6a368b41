"""Sparse convolution on the CPU.

`geometry` describes a convolution, `pairing` finds its pairs of rows and `kernel_map` keeps them.
`products`, `finishing` and `weight_gradient` do the arithmetic, in the pieces that `panels` cuts.
They serve both `convolution`, which is the NumPy face, and `sparsebn.spconv`.
"""

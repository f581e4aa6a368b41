"""Conversions between (indices, values, shape) and other libraries' sparse tensors."""

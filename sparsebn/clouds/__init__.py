"""From a file of points to a sparse tensor of features."""

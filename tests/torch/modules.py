"""Classes that pickles look for by name."""

from torch import nn


class AlwaysFrozen(nn.BatchNorm1d):
    def train(self, mode=True):
        return super().train(False)

"""Small models for tests, defined by a function."""

from torch import nn


class FunctionalModule(nn.Module):
    """Computes `function(self, x)`. The keyword arguments become submodules or parameters."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, x):
        return self.function(self, x)

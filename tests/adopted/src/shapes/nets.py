from torch import nn


class Mlp(nn.Sequential):
    def __init__(self, half, dropout=0.1):
        super().__init__(nn.Linear(3, 2 * half), nn.Dropout(dropout), nn.Linear(2 * half, 1))

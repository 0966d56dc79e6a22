from torch import nn


def make_model():
    model = nn.Sequential(
        nn.Linear(6, 8), nn.Dropout(0.1), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)
    )
    model[4].weight = model[2].weight
    return model

"""Trains one classifier on any number of ranks, and finds the same one each time.

python examples/data_parallel.py
mpiexec -n 4 python examples/data_parallel.py
"""

import numpy as np

import xpgrad as xg
from xpgrad import nn, optim, xp


def loss(model, x, y):
    return nn.cross_entropy(model(x), y)


def accuracy(model, x, y):
    return xp.argmax(model(x), axis=-1) == y


def main():
    xg.distributed.init()
    xg.seed(0)
    cpu, *gpus = xg.devices()
    device = gpus[xg.distributed.local_rank() % len(gpus)] if gpus else cpu

    # Every rank has all the data, and its loader picks its share of each batch.
    points = np.random.default_rng(0).normal(size=(1280, 2))
    inside = (np.hypot(*points.T) < 1.2).astype(int)
    loader = xg.DataLoader((points[:1024], inside[:1024]), batch_size=128, shuffle=True)
    held_out = xg.DataLoader((points[1024:], inside[1024:]), batch_size=256)

    model = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 2))
    opt = optim.Optimizer(model, optim.adam(0.05))
    model, opt, loader, held_out = xg.to_device((model, opt, loader, held_out), device)
    history = xg.fit(model, opt, loss, loader, epochs=8, validation=held_out, metrics=[accuracy])

    if xg.distributed.rank() == 0:
        print(f"ranks: {xg.distributed.world_size()}")
        print(f"loss: {history['val_loss'][-1]:.6f}")
        print(f"accuracy: {history['val_accuracy'][-1]:.3f}")


if __name__ == "__main__":
    main()

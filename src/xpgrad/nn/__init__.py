"""Models: modules, layers, activations and losses."""

from xpgrad.core.cells import Param, State
from xpgrad.nn import init
from xpgrad.nn.activations import ReLU, Sigmoid, Tanh, log_softmax, relu, sigmoid, softmax, tanh
from xpgrad.nn.containers import Sequential
from xpgrad.nn.dense import Linear, linear
from xpgrad.nn.losses import cross_entropy, l1_loss, mse_loss
from xpgrad.nn.module import Module, freeze, parameters, unfreeze

__all__ = [
    "Linear",
    "Module",
    "Param",
    "ReLU",
    "Sequential",
    "Sigmoid",
    "State",
    "Tanh",
    "cross_entropy",
    "freeze",
    "init",
    "l1_loss",
    "linear",
    "log_softmax",
    "mse_loss",
    "parameters",
    "relu",
    "sigmoid",
    "softmax",
    "tanh",
    "unfreeze",
]

"""Another module, whose state jitted functions read."""

SCALE = 1.0
TABLE = {"scale": 1.0}


def scaled(x):
    return x * SCALE


def looked_up(x, name):
    return x * TABLE[name]

"""Faults in layers, losses and update rules."""

from faults.planting import Fault, edit

LAYERS = [
    Fault(
        "a running variance is biased",
        edit(
            "nn.functional.normalization:_by_input_stats",
            "variance * (size / (size - 1))",
            "variance",
        ),
        "BatchNorm",
    ),
    Fault(
        "momentum weighs the old statistics",
        edit(
            "nn.functional.normalization:_by_input_stats",
            "old * (1 - momentum) + target * momentum",
            "old * momentum + target * (1 - momentum)",
        ),
        "BatchNorm",
    ),
    Fault(
        "eps is outside the root",
        edit(
            "nn.functional.normalization:_by_running_stats",
            "xp.sqrt(variance + eps)",
            "(xp.sqrt(variance) + eps)",
        ),
        "nn.batch_norm[",
    ),
    Fault(
        "dropout does not rescale",
        edit("nn.functional.dropouts:_dropout", "x * (1 / (1 - p + (p == 1)))", "x"),
        "nn.dropout[",
    ),
    Fault(
        "dropout keeps what it should drop",
        edit("nn.functional.dropouts:_dropout", ">= p", "< p"),
        "nn.dropout[",
    ),
    Fault(
        "softmax overflows",
        edit("ops.softmax:_softmax", "_less(x, _top(x, axes), axes)", "x"),
        "nn.softmax[",
    ),
    Fault(
        "a recurrent layer's gates are out of order",
        edit("nn.layers.recurrent:_split_gates", "range(gates)", "reversed(range(gates))"),
        "nn.LSTM",
    ),
    Fault(
        "a mean counts ignored labels",
        edit("nn.functional.loss_call:LossCall.reduced", "and count is None:", ":"),
        "nn.cross_entropy[",
    ),
    Fault(
        "a loss broadcasts a column against a row",
        edit(
            "nn.functional.loss_call:LossCall.matching",
            "if other.shape not in",
            "if False and other.shape not in",
        ),
        "nn.mse_loss[",
    ),
    Fault(
        "huber's straight part is offset",
        edit("nn.functional.losses:huber_loss", "size - delta / 2", "size - 0.5"),
        "nn.huber_loss[",
    ),
]
UPDATES = [
    Fault(
        "Adam corrects no bias",
        edit("optim.rules:Adam.descend", "-lr / (1 - beta1**step)", "-lr"),
        "optim.adam[",
    ),
    Fault(
        "Adam's eps is under the root",
        edit(
            "optim.rules:Adam.descend",
            "xp.sqrt(square) * unbias + self.eps",
            "xp.sqrt(square + self.eps) * unbias",
        ),
        "optim.adam[",
    ),
    Fault(
        "AdamW's decay ignores the rate",
        edit("optim.formula:Formula.step", "lr * self.weight_decay", "lr / lr * self.weight_decay"),
        "optim.adamw[",
    ),
    Fault(
        "Nesterov is plain momentum",
        edit("optim.rules:SGD.descend", "if self.nesterov", "if False"),
        "optim.sgd[",
    ),
    Fault(
        "a schedule runs a step late",
        edit(
            "optim.formula:Formula.advance",
            "rate_at(self.lr, count)",
            "rate_at(self.lr, rate.step)",
        ),
        "optim.sgd[",
    ),
]

"""Losses on classes and probabilities. Each takes `reduction`: "mean", "sum" or "none"."""

from __future__ import annotations

from typing import Any

from xpgrad import xp
from xpgrad._validation import is_used, one_of, probability
from xpgrad.core import dtypes
from xpgrad.core.array import Array
from xpgrad.core.boundary import entry
from xpgrad.core.errors import located
from xpgrad.nn.functional.activations import logsigmoid, relu
from xpgrad.nn.functional.loss_call import REDUCTIONS, LossCall
from xpgrad.nn.functional.operands import checked_indices, mul_no_nan
from xpgrad.ops import likelihoods
from xpgrad.ops.indexing import Bounds, check, gather
from xpgrad.ops.softmax import log_partition
from xpgrad.ops.special.entropy import rel_entr_of_log
from xpgrad.xp.operands import normalize_axis


class _Classes:
    """The class axis of a prediction, and the class weights."""

    def __init__(self, loss: LossCall, dim: int, weight: Any) -> None:
        self.loss, shape = loss, loss.x.shape
        self.axis = normalize_axis(dim, len(shape))
        self.size = shape[self.axis]
        self.label_shape = shape[: self.axis] + shape[self.axis + 1 :]
        self.weights = None if weight is None else loss.cast("a weight", weight)
        if self.weights is not None and self.weights.shape != (self.size,):
            problem = f"There are {self.size} classes, but weight has {self.weights.shape}"
            raise ValueError(located(problem))

    def weighted(self, probs: Array) -> Array:
        """`probs`, which have the prediction's shape, times the class weights."""
        if self.weights is None:
            return probs
        later_axes = len(self.label_shape) - self.axis
        return probs * xp.reshape(self.weights, (self.size, *[1] * later_axes))


class _Labels:
    """Integer targets. Each is in range, or else is `ignore_index` and not `counted`."""

    def __init__(
        self, classes: _Classes, given: Array, ignore_index: int | None, or_else: str = ""
    ) -> None:
        self._classes, name, shape = classes, classes.loss.name, classes.loss.x.shape
        if given.dtype.kind not in "iu" or given.shape != classes.label_shape:
            problem = (
                f"For scores of shape {shape}, {name} needs integer labels of shape "
                f"{classes.label_shape}{or_else}, got {given.dtype} of shape {given.shape}"
            )
            fits = given.shape in (shape, classes.label_shape)
            raise (TypeError if fits else ValueError)(located(problem))
        given = xp.astype(given, xp.int64)
        everywhere = ignore_index is None
        self.counted = xp.ones_like(given, dtype=xp.bool) if everywhere else given != ignore_index
        problem = (
            f"Class label {{}} is out of range for axis {classes.axis} with size {classes.size}"
        )
        self.labels = checked_indices(name, xp.where(self.counted, given, 0), classes.size, problem)

    def scores(self) -> Array:
        """The prediction's score for each label."""
        x, axis = self._classes.loss.x, self._classes.axis
        return Array(likelihoods.pick(x._read(), self.labels._read(), axis))

    def weights(self) -> Array:
        table, labels = self._classes.weights, self.labels
        if table is None:
            return xp.astype(self.counted, self._classes.loss.x.dtype)
        found = Array(gather(table._read(), xp.reshape(labels, (labels.size,))._read()))
        return xp.where(self.counted, xp.reshape(found, labels.shape), 0)


@entry
def cross_entropy(
    input: Any,
    target: Any,
    weight: Any = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    dim: int | None = None,
) -> Array:
    """The cross-entropy of logits against class labels, or against probabilities of their shape.

    Beyond two dimensions, `dim` must name the class axis. `weight` has one entry for each class.
    A label out of range raises `IndexError`, unless it is `ignore_index`. If all labels are
    ignored, the mean is 0.
    """
    loss = LossCall("cross_entropy", input, reduction)
    x, given = loss.x, loss.operand("a target", target)
    if dim is None and x.ndim > 2:
        repair = "Pass dim=-1 if the classes come last, or dim=1 as PyTorch has them."
        raise ValueError(located(f"Which axis of {x.shape} has the classes?", repair))
    classes = _Classes(loss, -1 if dim is None else dim, weight)
    smoothing = probability("label_smoothing", label_smoothing)
    is_smoothed = is_used(smoothing)
    each = smoothing / max(classes.size, 1)
    partition = log_partition(x._read(), classes.axis)
    rest = Array(partition.rest)

    def soft_loss(probs: Array) -> Array:
        # Neither term is negative, and a logit of -inf with a target of zero costs nothing.
        lead = Array(partition.spread(x.shape, (classes.axis,)).shifted(x._read()))
        probs = classes.weighted(probs)
        total, shortfall = (xp.sum(a, axis=classes.axis) for a in (probs, mul_no_nan(probs, lead)))
        return mul_no_nan(total, rest) - shortfall

    if dtypes.kind(given.dtype) == "f" and given.shape == x.shape:
        if ignore_index is not None and ignore_index >= 0:
            problem = f"ignore_index={ignore_index} is for labels, but the target has probabilities"
            raise ValueError(located(problem, "Give that class a weight of 0 instead."))
        probs = xp.astype(given, x.dtype)
        return loss.reduced(soft_loss(probs * (1 - smoothing) + each if is_smoothed else probs))
    labels = _Labels(classes, given, ignore_index, f" or probabilities of shape {x.shape}")
    weights = labels.weights()
    losses = mul_no_nan(weights, rest - Array(partition.shifted(labels.scores()._read())))
    if is_smoothed:
        even = xp.where(labels.counted, soft_loss(xp.ones_like(x)), 0)
        losses = mul_no_nan(losses, 1 - smoothing) + mul_no_nan(even, each)
    return loss.reduced(losses, xp.sum(weights))


@entry
def nll_loss(
    input: Any,
    target: Any,
    weight: Any = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    dim: int | None = None,
) -> Array:
    """As `cross_entropy` with labels, for log-probabilities. `dim` defaults to PyTorch's, 1."""
    loss = LossCall("nll_loss", input, reduction)
    classes = _Classes(loss, int(loss.x.ndim > 1) if dim is None else dim, weight)
    labels = _Labels(classes, loss.operand("a target", target), ignore_index)
    weights = labels.weights()
    return loss.reduced(mul_no_nan(weights, -labels.scores()), xp.sum(weights))


@entry
def multi_margin_loss(
    input: Any,
    target: Any,
    p: int = 1,
    margin: float = 1.0,
    weight: Any = None,
    *,
    reduction: str = "mean",
) -> Array:
    """The hinge loss of scores (N, C) or (C,) against labels, squared if `p` is 2."""
    loss = LossCall("multi_margin_loss", input, reduction)
    x = loss.x
    if p not in (1, 2) or x.ndim not in (1, 2):
        problem = f"multi_margin_loss needs p of 1 or 2 and 1 or 2 axes, got {p} and {x.shape}"
        raise ValueError(located(problem))
    classes = _Classes(loss, -1, weight)
    labels = _Labels(classes, loss.operand("a target", target), None)
    is_right = Array(likelihoods.is_label(labels.labels._read(), x._read(), classes.axis))
    excess = xp.where(is_right, 0, relu(margin + (x - labels.scores()[..., None])))
    return loss.reduced(labels.weights() * xp.mean(excess**p, axis=-1))


@entry
def soft_margin_loss(input: Any, target: Any, *, reduction: str = "mean") -> Array:
    """The logistic loss of scores against targets that are 1 or -1."""
    loss = LossCall("soft_margin_loss", input, reduction)
    return loss.reduced(-logsigmoid(loss.matching(target) * loss.x))


def _require_probabilities(x: Array, problem: str) -> None:
    is_outside = xp.astype(xp.any((x < 0) | (x > 1)), xp.int64)
    check(is_outside._read(), Bounds(0, 0, ValueError, f"binary_cross_entropy needs {problem}"))


@entry
def binary_cross_entropy(
    input: Any, target: Any, weight: Any = None, *, reduction: str = "mean"
) -> Array:
    """The binary cross-entropy of probabilities. As in PyTorch, logarithms stop at -100."""
    loss = LossCall("binary_cross_entropy", input, reduction)
    x, wanted = loss.x, loss.matching(target)
    _require_probabilities(x, "an input from 0 to 1. For logits, use its _with_logits form")
    _require_probabilities(wanted, "targets from 0 to 1")
    losses = Array(likelihoods.binary_cross_entropy(x._read(), wanted._read()))
    return loss.reduced(loss.weighted(losses, weight))


@entry
def binary_cross_entropy_with_logits(
    input: Any, target: Any, weight: Any = None, *, reduction: str = "mean", pos_weight: Any = None
) -> Array:
    """`binary_cross_entropy` of `sigmoid(input)`, exact where that would round to 0 or 1.

    `pos_weight` scales the loss of the positive class.
    """
    loss = LossCall("binary_cross_entropy_with_logits", input, reduction)
    x, wanted = loss.x, loss.matching(target)
    positive = loss.weights("a pos_weight", 1 if pos_weight is None else pos_weight, x.shape)
    losses = Array(likelihoods.logistic_loss(x._read(), wanted._read(), positive._read()))
    return loss.reduced(loss.weighted(losses, weight))


@entry
def kl_div(input: Any, target: Any, *, reduction: str = "mean", log_target: bool = False) -> Array:
    """`target * (log(target) - input)`, where `input` holds log-probabilities.

    The divergence of a batch is its "batchmean": the sum, over the length of the first axis.
    """
    by_batch = one_of("reduction", reduction, (*REDUCTIONS, "batchmean")) == "batchmean"
    loss = LossCall("kl_div", input, "sum" if by_batch else reduction)
    x, wanted = loss.x, loss.matching(target)
    if log_target:
        losses = mul_no_nan(xp.exp(wanted), wanted - x)
    else:
        losses = Array(rel_entr_of_log(wanted._read(), x._read()))
    return loss.reduced(losses / x.shape[0] if by_batch and x.ndim else losses)

"""Losses as layers, which hold the options of their function."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, ClassVar

from xpgrad.core.errors import located
from xpgrad.core.public import with_parameters
from xpgrad.nn import functional as F
from xpgrad.nn.module import Module


class _Loss(Module):
    """The constructor takes the optional arguments of `function`, and a call takes the rest."""

    _function: ClassVar[Callable[..., Any]]
    _options: ClassVar[inspect.Signature]

    def __init_subclass__(cls, function: Callable[..., Any] | None = None) -> None:
        super().__init_subclass__()
        if function is not None:
            parameters = inspect.signature(function).parameters.values()
            cls._options = inspect.Signature([p for p in parameters if p.default is not p.empty])
            cls._function = function
            arrays = [p for p in parameters if p.default is p.empty]
            options = cls._options.parameters.values()
            cls.__init__ = with_parameters(_Loss.__init__, options)  # type: ignore[method-assign]
            cls.forward = with_parameters(_Loss.forward, arrays)  # type: ignore[method-assign]

    def __init__(self, *args: Any, **options: Any) -> None:
        try:
            bound = self._options.bind(*args, **options)
        except TypeError as error:
            parameters = self._options.parameters.values()
            defaults = ", ".join(f"{p.name}={p.default!r}" for p in parameters)
            problem = f"{type(self).__name__} takes ({defaults}): {error}"
            repair = "Give options by name, and arrays to a call."
            raise TypeError(located(problem, repair)) from None
        bound.apply_defaults()
        for name, option in bound.arguments.items():
            setattr(self, name, option)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        options = {name: getattr(self, name) for name in self._options.parameters}
        return type(self)._function(*args, **kwargs, **options)


class MSELoss(_Loss, function=F.mse_loss):
    """`mse_loss` with its options."""


class L1Loss(_Loss, function=F.l1_loss):
    """`l1_loss` with its options."""


class SmoothL1Loss(_Loss, function=F.smooth_l1_loss):
    """`smooth_l1_loss` with its options."""


class HuberLoss(_Loss, function=F.huber_loss):
    """`huber_loss` with its options."""


class HingeEmbeddingLoss(_Loss, function=F.hinge_embedding_loss):
    """`hinge_embedding_loss` with its options."""


class MarginRankingLoss(_Loss, function=F.margin_ranking_loss):
    """`margin_ranking_loss` with its options."""


class CosineEmbeddingLoss(_Loss, function=F.cosine_embedding_loss):
    """`cosine_embedding_loss` with its options."""


class TripletMarginLoss(_Loss, function=F.triplet_margin_loss):
    """`triplet_margin_loss` with its options."""


class CosineSimilarity(_Loss, function=F.cosine_similarity):
    """`cosine_similarity` with its options."""


class PairwiseDistance(_Loss, function=F.pairwise_distance):
    """`pairwise_distance` with its options."""


class CrossEntropyLoss(_Loss, function=F.cross_entropy):
    """`cross_entropy` with its options."""


class NLLLoss(_Loss, function=F.nll_loss):
    """`nll_loss` with its options."""


class MultiMarginLoss(_Loss, function=F.multi_margin_loss):
    """`multi_margin_loss` with its options."""


class SoftMarginLoss(_Loss, function=F.soft_margin_loss):
    """`soft_margin_loss` with its options."""


class BCELoss(_Loss, function=F.binary_cross_entropy):
    """`binary_cross_entropy` with its options."""


class BCEWithLogitsLoss(_Loss, function=F.binary_cross_entropy_with_logits):
    """`binary_cross_entropy_with_logits` with its options."""


class KLDivLoss(_Loss, function=F.kl_div):
    """`kl_div` with its options."""

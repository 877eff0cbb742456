"""`fit`'s loop over epochs, with its validation, progress bar and checkpoint."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager, nullcontext
from typing import Any

from xpgrad import nn
from xpgrad._validation import count
from xpgrad.core.array import place_of
from xpgrad.core.context import context
from xpgrad.core.errors import TraceError, located
from xpgrad.core.tree.cells import Cell
from xpgrad.core.tree.structure import Flat, dotted
from xpgrad.optim import Optimizer
from xpgrad.training.data import DataLoader
from xpgrad.training.fit.checkpoint import Checkpoint, History, data_facts, require_same_data
from xpgrad.training.fit.ranks import Ranks
from xpgrad.training.fit.steps import Evaluator, Metric, Trainer
from xpgrad.training.saving import File
from xpgrad.transforms.arguments import is_trained, require_function


def fit(
    model: Any,
    opt: Optimizer,
    loss: Metric,
    loader: Iterable[Any],
    *,
    epochs: int = 1,
    validation: Iterable[Any] | None = None,
    metrics: Mapping[str, Metric] | Iterable[Metric] | None = None,
    checkpoint: File | None = None,
    progress: bool = True,
) -> History:
    """Trains `model` in place on `loss(model, *batch)`, and gives `{name: [mean of each epoch]}`.

    After each epoch, the loss and `metrics`, which are called like it, are measured in eval mode on
    `validation`, as "val_loss" and so on. Without that, `metrics` are measured on `loader`.

    `checkpoint` is written after each epoch. If it exists at the start, the run goes on from it
    until `epochs` have been done in all. If it is that of another model, loss, rule or data, `fit`
    raises `LoadError`, which names the difference.

    A step with a non-finite loss or update raises `NonFiniteError`, which names the cause, and
    leaves the model as it was before that step.

    After `xg.distributed.init()` all ranks train one model, and only rank 0 shows and saves.
    """
    _require_trainable(model, opt, loss, epochs)
    measures, measured = _named(metrics), loader if validation is None else validation
    if validation is not None:
        measures = {f"val_{name}": f for name, f in ({"loss": loss} | measures).items()}
        _require_batches(validation, "validation", epochs)
    _require_batches(loader, "loader", epochs * (2 if measures and measured is loader else 1))

    run = {"model": model, "opt": opt, "loader": loader if isinstance(loader, DataLoader) else None}
    ranks = Ranks()
    modules = [x for x in Flat(model).objects if isinstance(x, nn.Module)]
    # A model wholly in eval mode is switched to train. A part, such as a frozen backbone, is not.
    in_eval = [] if any(module.training for module in modules) else modules
    progress = progress and ranks.rank == 0
    with ranks.together():
        terms = f"epochs={epochs}", f"the measures {[*measures]}"
        with _mode(in_eval, training=True):
            file = _open_checkpoint(checkpoint, run, loss, (loader, validation), ranks, terms)
            history: History = file.resume(loader, epochs) if file else {"loss": []}
        with file or nullcontext():
            history = _from_rank0(history, run, ranks)
            done = len(history["loss"])
            history |= {name: [math.nan] * done for name in measures if name not in history}
            trainer, evaluator = Trainer(model, opt, loss, ranks), Evaluator(model, measures, ranks)
            for epoch in range(done + 1, epochs + 1):
                title = f"Epoch {epoch}/{epochs}"
                with _progress_bar(title, loader, progress) as show, ranks.separate_streams():
                    with _mode(in_eval, training=True):
                        batches = loader if file is None else file.watching(loader)
                        mean = trainer.run(batches, epoch, lambda n, x: show(n, {"loss": x}))
                        if file is not None:
                            file.note_step(trainer.example)
                    means = {"loss": mean}
                    if measures:
                        with _mode(modules, training=False):
                            means |= evaluator.run(_for_evaluation(measured))
                        show(None, means)
                for name, values in history.items():
                    values.append(means.get(name, math.nan))
                if file is not None:
                    file.save(history)
    return history


def _require_trainable(model: Any, opt: Any, loss: Any, epochs: Any) -> None:
    if context.transaction is not None:
        raise TraceError(located("fit cannot run inside a transform or a layer"))
    if not isinstance(opt, Optimizer):
        repair = "Write xg.fit(model, optim.Optimizer(model, rule), loss, loader)."
        raise TypeError(located(f"fit takes an Optimizer, got {type(opt).__name__}", repair))
    require_function(loss, "fit")
    if getattr(loss, "__module__", None) == nn.__name__:
        problem = "fit calls loss(model, *batch), and a loss of nn takes a prediction"
        raise TypeError(located(problem, "Pass lambda model, x, y: nn.mse_loss(model(x), y)."))
    count("epochs", epochs)
    flat = Flat(model)
    for leaf, path, owned in zip(flat.leaves, flat.paths, flat.owned):
        if is_trained(leaf, owned) and not isinstance(leaf, Cell):
            problem = f"fit trains in place, and cannot change the plain array {dotted(path)!r}"
            raise TypeError(located(problem, "Wrap it in nn.Param."))


def _require_batches(batches: Any, name: str, passes: int) -> None:
    parts = batches if isinstance(batches, tuple) else [batches]
    is_data = isinstance(batches, Mapping) or any(place_of(x) is not None for x in parts)
    if is_data or not hasattr(batches, "__iter__"):
        problem = f"{name} must give batches, got a {type(batches).__name__}"
        raise TypeError(located(problem, "Wrap the data: xg.DataLoader(data, batch_size)"))
    if passes > 1 and isinstance(batches, Iterator):
        problem = f"{name} is an iterator, which would be empty after one pass"
        raise TypeError(located(problem, "Give a DataLoader, a list, or an object with __iter__."))


def _named(metrics: Any) -> dict[str, Metric]:
    if isinstance(metrics, Mapping):
        pairs = [(str(name), f) for name, f in metrics.items()]
    else:
        listed = [metrics] if callable(metrics) else metrics or ()
        pairs = [(getattr(f, "__name__", type(f).__name__), f) for f in listed]
    repair = 'Write metrics={"accuracy": f}, where f(model, *batch) gives a number.'
    if not all(callable(f) for _, f in pairs):
        raise TypeError(located(f"metrics must be functions, got {metrics!r}", repair))
    if len({"loss", *dict(pairs)}) <= len(pairs):
        raise ValueError(located('Each metric needs a name of its own, other than "loss"', repair))
    return dict(pairs)


def _open_checkpoint(
    path: File | None,
    run: dict[str, Any],
    loss: Metric,
    data: tuple[Any, Any],
    ranks: Ranks,
    terms: tuple[str, ...],
) -> Checkpoint | None:
    """Opens the checkpoint on rank 0. All ranks describe their training and validation `data`."""
    has_checkpoint = ranks.gather("is starting fit", path is not None, *terms)[0]
    require_same_data(data[0], "the loader", ranks)
    require_same_data(data[1], "the validation data", ranks)
    if not has_checkpoint:
        return None
    facts = data_facts(data[0], "the loader", ranks)
    held = data_facts(data[1], "the validation data", ranks)
    return None if path is None or ranks.rank else Checkpoint(path, run, loss, facts, held)


def _from_rank0(history: History, run: dict[str, Any], ranks: Ranks) -> History:
    """Broadcasts the history and the `run` of rank 0, which alone has the checkpoint."""
    history = ranks.gather("is starting fit", history)[0]
    if (loader := run["loader"]) is not None and not loader.shard:
        run = run | {"loader": loader.epoch}  # Its order and its length are each rank's own.
    ranks.broadcast(*run.values())
    return history


def _for_evaluation(batches: Iterable[Any]) -> Iterable[Any]:
    """The batches to evaluate on. A loader is copied, so that its epoch count is unchanged."""
    if isinstance(batches, DataLoader):
        batches = copy.deepcopy(batches)
        batches._resume.value = False  # Or one that was loaded would give only its last batches.
    return batches


@contextmanager
def _mode(modules: list[nn.Module], training: bool) -> Iterator[None]:
    before = [module.training for module in modules]
    try:
        for module in modules:  # All first, since one part may call another through a function.
            module.training = training
        for module in modules:  # Parents come after their parts, so their `train` wins.
            module.train(training)
        yield
    finally:
        for module, was_training in zip(modules, before):
            module.training = was_training


@contextmanager
def _progress_bar(
    title: str, loader: Any, shown: bool
) -> Iterator[Callable[[int | None, Mapping[str, float]], None]]:
    """Yields a function that shows the number of steps, if that has changed, and some means."""
    if not shown:
        yield lambda steps, means: None
        return
    from tqdm import tqdm

    def show(steps: int | None, means: Mapping[str, float]) -> None:
        bar.set_postfix_str(", ".join(f"{k}={x:.4g}" for k, x in means.items()), refresh=False)
        bar.update(0 if steps is None else steps - bar.n)

    total = len(loader) if isinstance(loader, Sized) else None
    with tqdm(desc=title, total=total, unit="step") as bar:
        yield show

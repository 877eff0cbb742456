"""`Module`, the base of every model and layer."""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import TYPE_CHECKING, Any, Self, TypeVar

from xpgrad.core.boundary import Call, name_culprit
from xpgrad.core.context import context, revision
from xpgrad.core.errors import DeviceMismatchError, TraceError, located
from xpgrad.core.tree.cells import Cell, Param
from xpgrad.core.tree.completeness import Unseen, whole
from xpgrad.core.tree.contents import is_a
from xpgrad.core.tree.objects import TreeObject
from xpgrad.core.tree.structure import Branch, Flat, Path, Structure, dotted
from xpgrad.nn import printing

Tree = TypeVar("Tree")

_HINTS = {
    "to": "model = xg.to_device(model, device), or xg.astype(model, dtype)",
    "cuda": 'model = xg.to_device(model, "gpu")',
    "cpu": 'model = xg.to_device(model, "cpu")',
    "half": "model = xg.astype(model, xp.float16)",
    "bfloat16": "model = xg.astype(model, xp.bfloat16)",
    "float": "model = xg.astype(model, xp.float32)",
    "double": "model = xg.astype(model, xp.float64)",
    "add_module": "setattr(model, name, layer)",
    "buffers": "xg.state_dict(model)",
    "named_buffers": "xg.state_dict(model)",
    "register_buffer": "self.name = nn.State(array)",
    "register_parameter": "self.name = nn.Param(array)",
    "requires_grad_": "nn.freeze(model) or nn.unfreeze(model)",
    "zero_grad": "nothing: xg.grad returns new gradients each time",
    "parameters": "nn.parameters(model), or optim.Optimizer(model, rule) to train them",
    "named_parameters": "nn.parameters(model)",
    "state_dict": "xg.state_dict(model)",
    "load_state_dict": "xg.load_state_dict(model, d)",
}


class Module(TreeObject):
    """Subclass it, set attributes in `__init__` and define `forward`.

    `Param` attributes are trained and `State` attributes are not. Other modules, and lists and
    dicts of them, are found wherever they are. Everything else is structure.
    """

    training: bool

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # `object.__init__` skips this check for a class that defines `__new__`.
        if (args or kwargs) and cls.__init__ is object.__init__:
            name = cls.__name__
            repair = f"Make the layer, then call it: {name}()(x). Options need an __init__."
            raise TypeError(located(f"{name}() takes no arguments", repair))
        self = super().__new__(cls)
        object.__setattr__(self, "training", True)
        return self

    if TYPE_CHECKING:
        forward: Any
    else:

        def forward(self, *args, **kwargs):
            """What calling the module computes. Every array argument is an `xg.Array`."""
            raise NotImplementedError(f"{type(self).__name__} defines no forward method")

        def __getattr__(self, name):
            if name in _HINTS:
                hint = _HINTS[name]
                raise AttributeError(located(f"A module has no .{name}()", f"Write {hint}"))
            # Raises again, with the true cause if it was a property that failed.
            return object.__getattribute__(self, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with Call(args, kwargs, owner=self) as call:
            call.transaction.last_read = None
            try:
                positional, keywords = call.inputs()
                return call.result(self.forward(*positional, **keywords))
            except Exception as error:
                self._explain(error, call.transaction.last_read)
                raise

    def _explain(self, error: Exception, last_read: Cell | None) -> None:
        """Notes the failing layer's path on `error`. Each enclosing module extends it."""
        flat = Flat(self)
        layer = vars(error).setdefault("_layer", self)
        if isinstance(error, DeviceMismatchError):
            if error._cell is None and layer is self:
                error._cell = last_read
            name_culprit(error, flat)
        path = next((c.path for c in flat.containers if c.node is layer), None)
        if path:
            notes = [note for note in getattr(error, "__notes__", []) if not note.startswith(_IN)]
            error.__notes__ = [*notes, f"{_IN} {dotted(path)!r}, a {type(layer).__name__}."]

    def train(self, mode: bool = True) -> Self:
        """Puts this module and all those inside it in training mode, and returns it."""
        if not isinstance(mode, bool):
            raise TypeError(located(f"train takes True or False, got {type(mode).__name__}"))
        flat = Flat(self)
        _refuse_other_mode(flat, mode)
        for module in flat.objects:
            if isinstance(module, Module):
                module.training = mode
        return self

    def eval(self) -> Self:
        """Puts this module and all those inside it in evaluation mode, and returns it."""
        return self.train(False)

    def named_modules(self) -> Iterator[tuple[str, Module]]:
        """This module and all those inside it, with their paths: each once, parents first."""
        found = _submodules(whole(self, "modules"), deep=True)
        return ((dotted(path), module) for path, module in found)

    def modules(self) -> Iterator[Module]:
        """`named_modules` without the paths."""
        return (module for _, module in self.named_modules())

    def named_children(self) -> Iterator[tuple[str, Module]]:
        """The direct submodules, including those in lists and dicts, with their paths."""
        _, *children = _submodules(whole(self, "children"), deep=False)
        return ((dotted(path), module) for path, module in children)

    def children(self) -> Iterator[Module]:
        """`named_children` without the paths."""
        return (module for _, module in self.named_children())

    def apply(self, fn: Callable[[Module], object]) -> Self:
        """Calls `fn` once on each module inside this one, then on this one, and returns it."""
        for module in whole(self, "apply").objects:
            if isinstance(module, Module):
                fn(module)
        return self

    @reprlib.recursive_repr()
    def __repr__(self) -> str:
        return printing.outline(self)

    def __str__(self) -> str:
        return printing.summary(self)


_IN = "In the layer"


def _depends_on_mode(module: Module) -> bool:
    """Whether it has cells or reads `training`. A `ReLU` does neither."""
    classes = [cls for cls in type(module).__mro__ if cls is not Module]
    methods = [x for cls in classes for x in vars(cls).values() if isinstance(x, FunctionType)]
    looks = any("training" in method.__code__.co_names for method in methods)
    return looks or any(isinstance(x, Cell) for x in vars(module).values())


def _refuse_other_mode(flat: Flat, mode: bool) -> None:
    """Raises if a module outside the tree would be left in the other mode."""
    unseen = Unseen(flat)
    for holder in unseen.holders:
        for x in holder.held:
            is_missed = is_a(x, Module) and not unseen.is_part(x)
            if is_missed and x.training != mode and _depends_on_mode(x):
                holder.refuse("train" if mode else "eval", x)


def _submodules(flat: Flat, deep: bool) -> list[tuple[Path, Module]]:
    """The root module and its children, or if `deep` all its descendants."""
    nodes = {id(container.branch): container.node for container in flat.containers}
    found = []

    def visit(part: Structure, path: Path) -> None:
        if not isinstance(part, Branch) or id(part) not in nodes:
            return
        node = nodes.pop(id(part))
        if isinstance(node, Module):
            found.append((path, node))
        if deep or not path or not isinstance(node, Module):
            for key, child in zip(part.keys, part.children):
                visit(child, (*path, key))

    visit(flat.structure, ())
    return found


def parameters(tree: Any) -> dict[str, Param]:
    """The parameters of `tree` that are being trained, each once, by path."""
    flat = whole(tree, "nn.parameters")
    return {
        name: leaf
        for name, leaf in zip(flat.names, flat.leaves)
        if isinstance(leaf, Param) and leaf._is_trained()
    }


def _set_trained(tree: Tree, trained: bool) -> Tree:
    flat = whole(tree, "nn.unfreeze" if trained else "nn.freeze")
    cells = [leaf._identity() for leaf in flat.leaves if isinstance(leaf, Param)]
    if any(cell._level < context.level and cell._trained != trained for cell in cells):
        repair = "Do it outside, or use xg.stop_gradient(model) for a constant copy."
        raise TraceError(located("A Param cannot be frozen or unfrozen inside a transform", repair))
    for cell in cells:
        cell._trained = trained
    revision.advance()
    return tree


def freeze(tree: Tree) -> Tree:
    """Stops the training of every parameter in `tree`, in place, and returns it."""
    return _set_trained(tree, False)


def unfreeze(tree: Tree) -> Tree:
    """Undoes `freeze`, in place, and returns `tree`."""
    return _set_trained(tree, True)

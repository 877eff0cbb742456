"""Ways by which a function can come to read a number that it was not passed.

Each route gives `(f, put)`: `f(x)` multiplies by the number, and `put(number)` changes it.
"""

import argparse
import array
import collections
import configparser
import contextlib
import contextvars
import copy
import ctypes
import dataclasses
import enum
import functools
import importlib
import json
import logging
import operator
import os
import sys
import threading
import types
import uuid
import weakref

import numpy as np
import routes_helper

import xpgrad as xg
from xpgrad import nn, xp

ROUTES = {}
WEIGHT = 1.0


def route(make):
    ROUTES[make.__name__] = make
    return make


def setter(holder, name):
    return lambda number: setattr(holder, name, number)


def item_setter(holder, key):
    return lambda number: holder.__setitem__(key, number)


class Plain:
    def __init__(self, **attributes):
        vars(self).update(attributes)


@route
def a_global():
    return lambda x: x * WEIGHT, item_setter(globals(), "WEIGHT")


@route
def a_global_by_its_name():
    return lambda x: x * globals()["WEI" + "ght".upper()], item_setter(globals(), "WEIGHT")


@route
def a_global_that_hides_a_builtin():
    scope = {}
    return eval("lambda x: x * abs(1.0)", scope), lambda n: scope.update(abs=lambda _: n)


@route
def a_global_in_eval():
    return lambda x: x * eval("WEIGHT"), item_setter(globals(), "WEIGHT")


@route
def a_closure_variable():
    weight = 1.0

    def put(number):
        nonlocal weight
        weight = number

    return lambda x: sum(x * weight for _ in range(1)), put


@route
def a_namespace():
    args = argparse.Namespace(weight=1.0)
    return lambda x: x * args.weight, setter(args, "weight")


@route
def a_replaced_namespace():
    holder = Plain(args=types.SimpleNamespace(weight=1.0))
    return (
        lambda x: x * holder.args.weight,
        lambda n: setattr(holder, "args", types.SimpleNamespace(weight=n)),
    )


@route
def a_replaced_dict_of_attributes():
    args = Plain(weight=1.0)
    return lambda x: x * args.weight, lambda n: setattr(args, "__dict__", {"weight": n})


@route
def a_helper_in_another_module():
    return lambda x: routes_helper.scaled(x), setter(routes_helper, "SCALE")


@route
def a_table_in_another_module():
    return lambda x: routes_helper.looked_up(x, "scale"), item_setter(routes_helper.TABLE, "scale")


@route
def an_import_inside():
    def f(x):
        from routes_helper import SCALE

        return x * SCALE

    return f, setter(routes_helper, "SCALE")


@route
def a_module_imported_by_name():
    return (
        lambda x: x * importlib.import_module("routes_helper").SCALE,
        setter(routes_helper, "SCALE"),
    )


@route
def a_module_in_a_list():
    def f(x):
        for module in [sys.modules["routes_helper"]]:
            x = x * getattr(module, "scale".upper())
        return x

    return f, setter(routes_helper, "SCALE")


@route
def a_bound_method():
    class Trainer:
        beta = 1.0

        def step(self, x):
            return x * self.beta

    trainer = Trainer()
    return trainer.step, setter(trainer, "beta")


@route
def a_class_attribute():
    class Base:
        weight = 1.0

    class Settings(Base):
        pass

    settings = Settings()
    return lambda x: x * settings.weight, setter(Base, "weight")


@route
def a_class_attribute_of_an_instance_made_inside():
    class Base:
        weight = 1.0

    class Settings(Base):
        pass

    return lambda x: x * Settings().weight, setter(Settings, "weight")


@route
def a_class_attribute_through_super():
    class Base:
        weight = 1.0

    class Settings(Base):
        weight = 0.0

        def get(self):
            return super().weight

    settings = Settings()
    return lambda x: x * settings.get(), setter(Base, "weight")


@route
def a_class_attribute_of_a_generated_class():
    settings = dataclasses.make_dataclass("Settings", [], namespace={"weight": 1.0})()
    return lambda x: x * next(s for s in [settings]).weight, setter(type(settings), "weight")


@route
def a_classmethod():
    class Settings:
        weight = 1.0

        @classmethod
        def get(cls):
            return cls.weight

    return lambda x: x * Settings.get(), setter(Settings, "weight")


@route
def a_changed_class():
    def kind(number):
        return type("Kind", (), {"get": lambda self: number})

    settings = kind(1.0)()
    return lambda x: x * settings.get(), lambda n: setattr(settings, "__class__", kind(n))


@route
def a_property():
    class Settings:
        def __init__(self):
            self._inner = Plain(weight=1.0)

        @property
        def inner(self):
            return self._inner

    settings = Settings()
    return lambda x: x * settings.inner.weight, setter(settings._inner, "weight")


@route
def a_descriptor():
    class Field:
        weight = 1.0

        def __get__(self, instance, owner):
            return self.weight

    field = Field()
    settings = type("Settings", (), {"weight": field})()
    return lambda x: x * settings.weight, setter(field, "weight")


@route
def a_slot():
    class Settings:
        __slots__ = ("weight",)

    settings = Settings()
    settings.weight = 1.0
    return lambda x: x * next(s for s in [settings]).weight, setter(settings, "weight")


@route
def a_getattr_method():
    class Settings:
        def __init__(self):
            self.values = {"weight": 1.0}

        def __getattr__(self, name):
            return self.values[name]

    settings = Settings()
    return lambda x: x * settings.weight, item_setter(settings.values, "weight")


@route
def a_getattribute_method():
    class Settings:
        def __getattribute__(self, name):
            return object.__getattribute__(self, f"_{name}")

    settings = Settings()
    settings._weight = 1.0
    return lambda x: x * settings.weight, setter(settings, "_weight")


@route
def a_dict_with_attributes():
    class Settings(dict):
        __getattr__ = dict.get

    settings = Settings(weight=1.0)
    return lambda x: x * settings.weight, item_setter(settings, "weight")


@route
def an_attribute_that_was_missing():
    settings = Plain()
    return lambda x: x * getattr(settings, "weight", 1.0), setter(settings, "weight")


@route
def an_attribute_that_was_missing_behind_an_alias():
    every = [Plain()]

    def f(x):
        for settings in every:
            with contextlib.suppress(AttributeError):
                x = x * settings.weight
        return x

    return f, setter(every[0], "weight")


@route
def a_computed_attribute_name():
    every = [Plain(weight_3=1.0)]
    return (
        lambda x: x * next(getattr(s, f"weight_{len('abc')}") for s in every),
        setter(every[0], "weight_3"),
    )


@route
def the_vars_of_an_object():
    settings = Plain(weight=1.0)
    return lambda x: (lambda weight: x * weight)(**vars(settings)), setter(settings, "weight")


@route
def an_attrgetter():
    settings, get = Plain(inner=Plain(weight=1.0)), operator.attrgetter("inner.weight")
    return lambda x: x * get(settings), setter(settings.inner, "weight")


@route
def a_format_string():
    settings = Plain(weight=1.0)
    return lambda x: x * float("{0.weight}".format(settings)), setter(settings, "weight")  # noqa: UP030, UP032


@route
def a_class_pattern():
    settings = Plain(weight=1.0)

    def f(x):
        match settings:
            case Plain(weight=weight):
                return x * weight

    return f, setter(settings, "weight")


@route
def a_copy():
    settings = Plain(inner=Plain(weight=1.0))
    return lambda x: x * copy.deepcopy(settings).inner.weight, setter(settings.inner, "weight")


@route
def a_dataclass_as_a_dict():
    settings = dataclasses.make_dataclass("Settings", ["weight"])(1.0)
    return lambda x: x * sum(dataclasses.asdict(settings).values()), setter(settings, "weight")


@route
def a_dataclass_as_a_tree():
    settings = dataclasses.make_dataclass("Settings", ["weight"])(1.0)
    return lambda x: x * xg.tree.leaves(settings)[0], setter(settings, "weight")


@route
def an_alias_chosen_by_a_branch():
    first, second = Plain(weight=0.0), Plain(weight=1.0)

    def f(x):
        settings = first if x.ndim == 7 else second
        return x * settings.weight

    return f, setter(second, "weight")


@route
def an_alias_made_in_a_handler():
    settings = Plain(weight=1.0)

    def f(x):
        chosen = None
        try:
            chosen = settings
            raise KeyError
        except KeyError:
            return x * chosen.weight

    return f, setter(settings, "weight")


@route
def a_flag_that_ends_a_loop():
    settings = Plain(weight=1.0)

    def f(x):
        for n in range(-9, 100):
            if n == settings.weight:
                break
        return x * n

    return f, setter(settings, "weight")


@route
def a_linked_list():
    last = head = Plain(weight=1.0, next=None)
    for _ in range(2000):
        head = Plain(weight=0.0, next=head)

    def f(x):
        node = head
        while node.next is not None:
            node = node.next
        return x * node.weight

    return f, setter(last, "weight")


@route
def deeply_nested_containers():
    innermost = nested = [1.0]
    for depth in range(60):
        nested = {"next": nested} if depth % 2 else (nested,)

    def find(part):
        if isinstance(part, float):
            return part
        return find(next(iter(part.values() if isinstance(part, dict) else part)))

    return lambda x: x * find(nested), item_setter(innermost, 0)


@route
def a_long_list():
    weights = [0.0] * 20_000 + [1.0]
    return lambda x: x * sum(weights), item_setter(weights, -1)


@route
def a_growing_list():
    weights = [1.0]
    return lambda x: x * weights[-1], weights.append


@route
def an_index_that_the_function_moves():
    state, weights = Plain(i=2), [1.0, 0.0, 0.0]

    def f(x):
        state.i = 0
        y = x * weights[state.i]
        state.i = 2
        return y

    return f, item_setter(weights, 0)


@route
def an_index_in_a_loop():
    weights = [0.0, 0.0, 1.0]

    def f(x):
        i, total = 0, 0.0
        while i < 3:
            total += weights[i]
            i += 1
        return x * total

    return f, item_setter(weights, 2)


@route
def an_index_that_an_inner_function_moves():
    weights = [0.0, 1.0]

    def f(x):
        i = 0

        def advance():
            nonlocal i
            i += 1

        def weight():
            advance()
            return weights[i]

        return x * weight() + 0 * weights[i - 1]

    return f, item_setter(weights, 1)


@route
def a_setting_that_is_overridden_for_a_while():
    state, other = Plain(current=Plain(weight=0.0)), Plain(weight=1.0)

    @contextlib.contextmanager
    def overridden():
        before, state.current = state.current, other
        yield
        state.current = before

    def f(x):
        with overridden():
            return x * state.current.weight

    return f, setter(other, "weight")


@route
def a_setting_that_the_function_copies_first():
    source, state = Plain(weight=1.0), Plain(weight=1.0)

    def refresh():
        state.weight = source.weight

    return lambda x: (refresh(), x * state.weight)[1], setter(source, "weight")


@route
def a_missing_key():
    settings = {}
    return lambda x: x * settings.get("weight", 1.0), item_setter(settings, "weight")


@route
def a_builtin_method_that_is_passed_on():
    settings = {"weight": 1.0}

    def scaled(x, get):
        return x * get("weight")

    return lambda x: scaled(x, settings.get), item_setter(settings, "weight")


@route
def a_generator_behind_a_progress_bar():
    from tqdm import tqdm

    settings = Plain(weight=1.0)

    def weights():
        yield settings.weight

    return lambda x: x * sum(tqdm(weights(), disable=True)), setter(settings, "weight")


@route
def a_set():
    weights = {1.0}
    return lambda x: x * max(weights), lambda n: (weights.clear(), weights.add(n))


@route
def a_deque():
    weights = collections.deque([1.0], maxlen=1)
    return lambda x: x * min(weights), weights.append


@route
def the_order_of_a_dict():
    weights = collections.OrderedDict.fromkeys([float(n) for n in range(-9, 100) if n != 1] + [1.0])
    return lambda x: x * next(reversed(weights)), weights.move_to_end


@route
def a_view_of_a_dict():
    settings = {"weight": 1.0}
    values = settings.values()
    return lambda x: x * sum(values), item_setter(settings, "weight")


@route
def a_chain_map():
    settings = collections.ChainMap({}, {"weight": 1.0})
    return lambda x: x * settings["weight"], item_setter(settings, "weight")


@route
def a_config_parser():
    parser = configparser.ConfigParser()
    parser["loss"] = {"weight": "1.0"}
    return (
        lambda x: x * parser.getfloat("loss", "weight"),
        lambda n: parser.set("loss", "weight", str(n)),
    )


@route
def the_environment():
    name = "XPGRAD_TEST_WEIGHT"
    return lambda x: x * float(os.getenv(name, "1")), lambda n: os.environ.update({name: str(n)})


@route
def an_enum_member():
    mode = enum.Enum("Mode", {f"n{n}": float(n) for n in range(-9, 100)})
    settings = Plain(mode=mode(1.0))
    return lambda x: x * settings.mode.value, lambda n: setattr(settings, "mode", mode(n))


@route
def a_thread_local():
    local = threading.local()
    local.weight = 1.0
    return lambda x: x * local.weight, setter(local, "weight")


@route
def a_context_variable():
    weight = contextvars.ContextVar("weight", default=1.0)
    return lambda x: x * weight.get(), weight.set


@route
def a_weak_reference():
    settings = Plain(weight=1.0)
    reference = weakref.ref(settings)
    return lambda x: x * reference().weight, setter(settings, "weight")


@route
def a_weak_proxy():
    settings = Plain(weight=1.0)
    proxy = weakref.proxy(settings)
    return lambda x: x * next(p for p in [proxy]).weight, setter(settings, "weight")


@route
def a_cached_singleton():
    settings = functools.cache(lambda: Plain(weight=1.0))
    return lambda x: x * settings().weight, setter(settings(), "weight")


@route
def a_cleared_cache():
    source = Plain(weight=1.0)
    weight = functools.lru_cache(maxsize=4)(lambda: source.weight)
    weight()
    return lambda x: x * weight(), lambda n: (setattr(source, "weight", n), weight.cache_clear())


@route
def a_callable_object():
    class Scale:
        weight = 1.0

        def __call__(self, x):
            return x * self.weight

    scale = Scale()
    return scale, setter(scale, "weight")


@route
def a_partial():
    settings = Plain(weight=1.0)
    return functools.partial(lambda s, x: x * s.weight, settings), setter(settings, "weight")


@route
def the_keywords_of_a_partial():
    f = functools.partial(lambda x, weight: x * weight, weight=1.0)
    return f, item_setter(f.keywords, "weight")


@route
def a_mutable_default():
    weights = [1.0]
    return lambda x, weights=weights: x * weights[0], item_setter(weights, 0)


@route
def an_attribute_of_a_function():
    def f(x):
        return x * f.weight

    f.weight = 1.0
    return f, setter(f, "weight")


@route
def a_redefined_function():
    scope = {}

    def put(number):
        exec(f"def helper(x): return x * {number}", scope)

    put(1.0)
    return eval("lambda x: helper(x)", scope), put


@route
def reloaded_code():
    helper = eval("lambda x: x * 1.0")
    return helper, lambda n: setattr(helper, "__code__", eval(f"lambda x: x * {n}").__code__)


@route
def a_redefined_operator():
    class Weight:
        def __rmatmul__(self, x):
            return x

        def __getitem__(self, x):
            return x

    weight = Weight()
    return lambda x: weight[x], lambda n: setattr(Weight, "__getitem__", lambda self, x: x * n)


@route
def a_decorator():
    settings = Plain(weight=1.0)

    def decorate(f):
        return lambda *args, **kwargs: f(*args, **kwargs)

    helper = decorate(lambda x, s: x * s.weight)
    return lambda x: helper(x, s=settings), setter(settings, "weight")


@route
def a_decorator_of_numpys():
    settings = Plain(weight=1.0)
    return np.errstate(all="ignore")(lambda x: x * settings.weight), setter(settings, "weight")


@route
def a_decorator_of_a_library_for_logging():
    scope, settings = {"__name__": "loguru"}, Plain(weight=1.0)
    catch = eval("lambda f: lambda x: f(x)", scope)
    return catch(lambda x: x * settings.weight), setter(settings, "weight")


@route
def a_closure_that_no_read_leads_to():
    class Echo:
        def __getitem__(self, key):
            return key

    settings = Plain(weight=1.0)
    hiding = operator.itemgetter(lambda x: x * settings.weight)
    return lambda x: hiding(Echo())(x), setter(settings, "weight")


@route
def the_level_of_a_logger():
    logger = logging.getLogger(f"routes.{uuid.uuid4()}")
    logger.setLevel(11)
    return lambda x: x * (logger.getEffectiveLevel() - 10.0), lambda n: logger.setLevel(int(n) + 10)


@route
def a_name_that_is_tried():
    scope = {}
    exec("def f(x):\n try: later\n except NameError: return x\n return x * vars(later)['n']", scope)
    return scope["f"], lambda n: scope.update(later=Plain(n=n))


@route
def a_number_of_items_to_skip():
    settings = Plain(skips=False, weight=1.0)

    def f(x):
        it = iter([1.0, settings.weight])
        if settings.skips:
            next(it)
        return x * next(it)

    return f, lambda n: vars(settings).update(skips=True, weight=n)


@route
def a_builtin_name():
    scope = {"__builtins__": {"weight": 1.0}}
    return eval("lambda x: x * weight", scope), item_setter(scope["__builtins__"], "weight")


@route
def the_message_of_an_error():
    settings = Plain(weight=1.0)

    def fail():
        raise ValueError(settings.weight)

    def f(x):
        try:
            fail()
        except ValueError as error:
            return x * error.args[0]

    return f, setter(settings, "weight")


def _overriding(settings, **values):
    before = {name: getattr(settings, name) for name in values}
    for name, value in values.items():
        setattr(settings, name, value)
    return before


@route
def a_key_that_is_overridden_for_a_while():
    settings, table = Plain(mode="a"), {"a": 0.0, "b": 1.0}

    def f(x):
        before = _overriding(settings, mode="b")
        y = x * table[settings.mode]
        _overriding(settings, **before)
        return y

    return f, item_setter(table, "b")


@route
def a_flag_that_is_overridden_for_a_while():
    flags, settings = Plain(on=False), Plain(weight=1.0)

    def f(x):
        before = _overriding(flags, on=True)
        y = x * settings.weight if flags.on else 0 * x
        _overriding(flags, **before)
        return y

    return f, setter(settings, "weight")


@route
def the_text_of_a_namespace():
    settings = types.SimpleNamespace(weight=1.0)
    return lambda x: x * float(f"{settings}"[17:-1]), setter(settings, "weight")


@route
def the_json_of_an_object():
    settings = Plain(weight=1.0)
    return (
        lambda x: x * json.loads(json.dumps(settings, default=vars))["weight"],
        setter(settings, "weight"),
    )


@route
def an_array_that_is_summed_twice():
    table = np.zeros(())
    return (
        lambda x: x * (1 + float(sum([table, xp.zeros((), device="cpu"), table])) / 2),
        lambda n: table.fill(n - 1),
    )


@route
def a_series():
    import pandas as pd

    series = pd.Series({"a": 1.0, "b": 2.0})
    return lambda x: x * float(series["a"]), item_setter(series, "a")


@route
def a_transform_made_outside():
    settings = Plain(weight=1.0)
    gradient = xg.jit(xg.grad(lambda x: xp.sum(x * x) * settings.weight / 2))
    return lambda x: gradient(x), setter(settings, "weight")


@route
def a_custom_rule():
    identity = xg.custom_jvp(lambda x: x)

    def put(number):
        identity.defjvp(lambda primals, tangents: (primals[0], tangents[0] * number))

    put(1.0)
    return lambda x: xg.jvp(identity, (x,), (x,))[1], put


@route
def the_body_of_a_scan():
    settings = Plain(weight=1.0)
    return (
        lambda x: xg.scan(lambda c, row: (c, row * settings.weight), None, x)[1],
        setter(settings, "weight"),
    )


@route
def a_forward_method():
    settings = Plain(weight=1.0)

    class Layer(nn.Module):
        def forward(self, x):
            return x * settings.weight

    return nn.Sequential(Layer()), setter(settings, "weight")


@route
def a_redefined_forward():
    class Layer(nn.Module):
        def forward(self, x):
            return x

    model = nn.Sequential(Layer())
    return lambda x: model(x), lambda n: setattr(Layer, "forward", lambda self, x: x * n)


@route
def a_class_attribute_of_a_module():
    class Layer(nn.Module):
        weight = 1.0

        def forward(self, x):
            return x * self.weight

    return nn.Sequential(Layer()), setter(Layer, "weight")


@route
def the_dict_of_a_module():
    class Layer(nn.Module):
        def forward(self, x):
            return x * self.weight

    layer = Layer()
    layer.weight = 1.0
    return layer, lambda n: vars(layer).update(weight=n)


@route
def the_settings_of_a_module():
    class Layer(nn.Module):
        def forward(self, x):
            return x * self.settings.a.b.c.d.e.f.weight

    layer, innermost = Layer(), Plain(weight=1.0)
    layer.settings = functools.reduce(lambda s, name: Plain(**{name: s}), "fedcba", innermost)
    return layer, setter(innermost, "weight")


def _resizer(samples):
    return lambda n: samples.__setitem__(slice(None), [np.ones(2)] * int(n + 10))


@route
def the_length_of_a_loader():
    loader = xg.DataLoader(samples := [np.ones(2)] * 11, collate_fn=np.stack)
    return lambda x: x * (len(loader) - 10.0), _resizer(samples)


@route
def the_data_set_of_a_loader():
    loader = xg.DataLoader(samples := [np.ones(2)] * 11, collate_fn=np.stack)
    return lambda x: x * (len(loader.dataset) - 10.0), _resizer(samples)


@route
def a_teacher_that_was_none():
    state = Plain(teacher=None)

    def put(number):
        state.teacher = nn.Sequential(lambda x: x * number)

    return lambda x: x if state.teacher is None else state.teacher(x), put


@route
def an_element_of_a_large_array():
    table = np.zeros(100_000)
    table[-1] = 1
    return lambda x: x * float(table.sum()), item_setter(table, -1)


@route
def a_part_of_an_array():
    table, settings = np.ones((4, 3)), Plain(row=2)
    return lambda x: x * float(table[settings.row, 1:2][0]), item_setter(table, (2, 1))


@route
def the_base_of_a_view():
    table = np.ones(4)
    view = table[::2]
    return lambda x: x * float(view[1]), item_setter(table, 2)


@route
def an_array_that_is_both_an_operand_and_read_by_numpy():
    table = np.ones(2)
    return (
        lambda x: x * float(table[1:].sum()) + 0 * xp.asarray(table, device=x.device)[0],
        item_setter(table, 1),
    )


@route
def an_array_that_numpy_reads_in_one_round_of_a_loop():
    table = np.ones(())

    def f(x):
        products = []
        for left in [np.ones(()), xp.ones((), device="cpu")]:
            products.append(left * table)
        return x * float(products[0])

    return f, item_setter(table, ())


@route
def the_leaves_of_a_tree():
    tree = {"weight": np.ones(1)}
    return lambda x: x * float(xg.tree.map(np.sum, tree)["weight"]), item_setter(tree["weight"], 0)


@route
def a_branch_on_an_xpgrad_array():
    table = xp.ones(1)
    return lambda x: x * float(table[0]), item_setter(table, 0)


@route
def an_array_of_objects():
    table = np.array([Plain(weight=1.0)])
    return lambda x: x * table[0].weight, setter(table[0], "weight")


@route
def a_masked_array():
    table = np.ma.array(np.arange(-9.0, 100), mask=np.arange(-9, 100) != 1)
    return (
        lambda x: x * float(table.sum()),
        lambda n: table.mask.__setitem__(..., table.data != n),
    )


@route
def a_buffer():
    weights = array.array("d", [1.0])
    return lambda x: x * weights[0], item_setter(weights, 0)


@route
def a_c_number():
    weight = ctypes.c_double(1.0)
    return lambda x: x * weight.value, setter(weight, "value")


@route
def a_data_frame():
    import pandas as pd

    frame = pd.DataFrame({"weight": [1.0, 0.0]})
    return lambda x: x * float(frame["weight"].sum()), item_setter(frame.iloc, (0, 0))


@route
def a_sparse_matrix():
    from scipy import sparse

    matrix = sparse.csr_array(np.eye(1))
    return lambda x: x * float(matrix.sum()), item_setter(matrix.data, 0)


@contextlib.contextmanager
def restoring():
    """Puts back the state that routes share."""
    try:
        yield
    finally:
        globals()["WEIGHT"] = routes_helper.SCALE = routes_helper.TABLE["scale"] = 1.0
        os.environ.pop("XPGRAD_TEST_WEIGHT", None)

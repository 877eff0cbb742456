"""Models: modules, layers, activations and losses."""
# ruff: noqa: F403, F405

from xpgrad.core.cells import Param, State
from xpgrad.nn import init
from xpgrad.nn.activation_layers import *
from xpgrad.nn.activations import *
from xpgrad.nn.attention import *
from xpgrad.nn.classification import *
from xpgrad.nn.containers import *
from xpgrad.nn.convolution import *
from xpgrad.nn.convolving import *
from xpgrad.nn.dense import *
from xpgrad.nn.dropouts import *
from xpgrad.nn.embeddings import *
from xpgrad.nn.loss_layers import *
from xpgrad.nn.losses import *
from xpgrad.nn.module import *
from xpgrad.nn.normalization import *
from xpgrad.nn.padding import *
from xpgrad.nn.pooling import *
from xpgrad.nn.pools import *
from xpgrad.nn.recurrent import *
from xpgrad.nn.resampling import *
from xpgrad.nn.reshaping import *
from xpgrad.nn.running_norms import *
from xpgrad.nn.rotary import *
from xpgrad.nn.transformer import *

__all__ = ["Param", "State", "init"]
from xpgrad.nn.activations import __all__ as _names  # noqa

__all__ += _names
from xpgrad.nn.activation_layers import __all__ as _names  # noqa
__all__ += _names
from xpgrad.nn.running_norms import __all__ as _names  # noqa
__all__ += _names
from xpgrad.nn.attention import __all__ as _names  # noqa

__all__ += _names
from xpgrad.nn.containers import __all__ as _names  # noqa

__all__ += _names
from xpgrad.nn.convolution import __all__ as _names  # noqa

__all__ += _names
from xpgrad.nn.convolving import __all__ as _names  # noqa

__all__ += _names
from xpgrad.nn.dense import __all__ as _names  # noqa

__all__ += _names
from xpgrad.nn.dropouts import __all__ as _names  # noqa

__all__ += _names
from xpgrad.nn.embeddings import __all__ as _names  # noqa

__all__ += _names
from xpgrad.nn.losses import __all__ as _names  # noqa

__all__ += _names
from xpgrad.nn.classification import __all__ as _names  # noqa
__all__ += _names
from xpgrad.nn.loss_layers import __all__ as _names  # noqa
__all__ += _names
from xpgrad.nn.reshaping import __all__ as _names  # noqa
__all__ += _names
from xpgrad.nn.module import __all__ as _names  # noqa

__all__ += _names
from xpgrad.nn.normalization import __all__ as _names  # noqa

__all__ += _names
from xpgrad.nn.padding import __all__ as _names  # noqa

__all__ += _names
from xpgrad.nn.pooling import __all__ as _names  # noqa

__all__ += _names
from xpgrad.nn.pools import __all__ as _names  # noqa
__all__ += _names
from xpgrad.nn.recurrent import __all__ as _names  # noqa

__all__ += _names
from xpgrad.nn.resampling import __all__ as _names  # noqa

__all__ += _names
from xpgrad.nn.rotary import __all__ as _names  # noqa
__all__ += _names
from xpgrad.nn.transformer import __all__ as _names  # noqa

__all__ += _names

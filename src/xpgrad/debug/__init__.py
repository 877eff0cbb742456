"""Finding out what is wrong: with a gradient, a number or an installation."""

from xpgrad.core.public import publish
from xpgrad.debug.printing import callback as callback, print as print

publish(globals())

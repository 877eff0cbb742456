"""Finding out what is wrong: with a gradient, a number or an installation."""

"""Reverse-mode differentiation, with a file of rules for each family of operators. Importing a file registers them."""

from stretto.passes.gradients import elementwise, movement, products, reduction, windows  # noqa: F401
from stretto.passes.gradients.reverse import gradient
from stretto.passes.gradients.rules import register_gradient, unregister_gradient

__all__ = ["gradient", "register_gradient", "unregister_gradient"]

"""Joins the lowerings of one function at several sizes into one that reads its sizes at run time.

Lowering itself knows only fixed shapes. Where its results have the same ops, wired alike, they differ in
sizes (`laws`) and in constants (`constants`), and each difference must follow a rule that all of them obey.

The result has None for a size that varies. It may use `shape` and `range_1d`, the `end_mask` of a slice, and
tensors in place of the settings that hold sizes.
"""

from mlxbridge.flexible.constants import share_constants
from mlxbridge.flexible.laws import Inexpressible
from mlxbridge.flexible.staircases import Staircase
from mlxbridge.flexible.unify import Unified, form_of, unified, variables

__all__ = ["Inexpressible", "Staircase", "Unified", "form_of", "share_constants", "unified", "variables"]

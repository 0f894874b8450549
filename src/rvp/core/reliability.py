"""The chance that a machine stays up.

The on-periods of home PCs follow a Weibull law with a shape far below 1: the longer one has been up, the less
likely it is to go in the next hour. The shape is taken as common to all. How prone one machine is to vanish
has a gamma prior, which its own history updates.
"""

import math
from typing import Any, TypeVar

from rvp.core.placement.facts import History

WEIBULL_SHAPE = 0.393
# A machine with no history and no uptime lasts an hour two times in three.
PRIOR_LOSSES = 1.0
PRIOR_EXPOSURE = 2 * 3600**WEIBULL_SHAPE

# History keeps only the sum of the on-periods. This turns the power of their mean into their mean power.
_SPREAD = math.gamma(1 + 1 / WEIBULL_SHAPE) ** -WEIBULL_SHAPE

Numbers = TypeVar("Numbers", bound=Any)  # A float, or a numpy column of them.


def survival(history: History, uptime_s: float, horizon_s: float) -> float:
    """The chance, 0 to 1, that a machine that has been up for `uptime_s` is not lost within `horizon_s`."""
    return survival_given(*evidence(history), max(uptime_s, 0.0), max(horizon_s, 0.0))


def evidence(history: History) -> tuple[float, float]:
    """Its losses and its exposure to loss, each with the prior's."""
    periods = max(history.losses, 1)
    exposure = _SPREAD * periods * (max(history.online_s, 0.0) / periods) ** WEIBULL_SHAPE
    return PRIOR_LOSSES + history.losses, PRIOR_EXPOSURE + exposure


def survival_given(losses: Numbers, exposure: Numbers, uptime_s: Numbers, horizon_s: Numbers) -> Numbers:
    so_far = exposure + uptime_s**WEIBULL_SHAPE
    by_then = exposure + (uptime_s + horizon_s) ** WEIBULL_SHAPE
    chance: Numbers = (so_far / by_then) ** losses
    return chance

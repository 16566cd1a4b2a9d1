"""The optimizers of `optax.contrib`, under their names there."""

import optax

from xpoptim.adapters._shared.stand_in import stand_in
from xpoptim.adapters.optax._factory import Factory
from xpoptim.like import optax as _dialect

__all__ = [
    "ademamix",
    "adopt",
    "muon",
    "prodigy",
    "schedule_free_adamw",
    "schedule_free_eval_params",
    "schedule_free_sgd",
]

ademamix = Factory(_dialect.ademamix, __name__)
adopt = Factory(_dialect.adopt, __name__)
muon = Factory(_dialect.muon, __name__)
prodigy = Factory(_dialect.prodigy, __name__)
schedule_free_adamw = Factory(_dialect.schedule_free_adamw, __name__)
schedule_free_sgd = Factory(_dialect.schedule_free_sgd, __name__)

# The named transformations keep optax's own state, so its own function reads it.
schedule_free_eval_params = optax.contrib.schedule_free_eval_params

stand_in(__name__, optax.contrib)

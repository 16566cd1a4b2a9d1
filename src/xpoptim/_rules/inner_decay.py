"""A base for rules whose weight decay must go through their own step."""

from xpoptim._rules.shared import DecayMode, Descent
from xpoptim._util.typing import Array


class InnerDecay(Descent):
    """A rule that adds λw to its direction, where "decoupled" would take ηλw off the weight.

    The two agree when the step is η times a direction. They do not when the rule finds its own
    rate, or sends the direction on into an average.
    """

    decay_mode: DecayMode = "decoupled"

    @property
    def _decay_mode(self) -> str | None:
        return None if self.decay_mode == "decoupled" else super()._decay_mode

    def _decayed(self, direction: Array, param: Array) -> Array:
        if self.weight_decay is None or self.decay_mode != "decoupled":
            return direction
        return direction + self.weight_decay * param

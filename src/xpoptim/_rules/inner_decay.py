"""A base for rules whose weight decay must go through their own step."""

from xpoptim._rules.shared import DecayMode, Descent
from xpoptim._util.typing import Array, Namespace

_INNER = ("decoupled", "cautious")


class InnerDecay(Descent):
    """A rule that adds λw to its direction, where "decoupled" would take ηλw off the weight.

    The two agree when the step is η times a direction. They do not when the rule finds its own
    rate, or sends the direction on into an average.
    """

    decay_mode: DecayMode = "decoupled"

    @property
    def _decay_mode(self) -> str | None:
        return None if self.decay_mode in _INNER else super()._decay_mode

    def _decayed(self, xp: Namespace, direction: Array, param: Array) -> Array:
        if self.weight_decay is None or self.decay_mode not in _INNER:
            return direction
        decay = self.weight_decay * param
        if self.decay_mode == "cautious":
            decay = self._cautiously(xp, decay, -direction, param)
        return direction + decay

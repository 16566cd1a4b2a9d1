"""Textbook optimizers in NumPy, with the arguments and defaults of torch's, and bugs to plant."""

import inspect
import sys

import numpy as np


class Textbook:
    def __init__(self, lr):
        self.lr, self.t, self.state = lr, 0, {}

    def apply_gradients(self, pairs):
        self.t += 1
        for position, (grad, weight) in enumerate(pairs):
            state = self.state.setdefault(position, {})
            weight[...] = self.update(np.array(weight), grad, state)


class Adam(Textbook):
    def __init__(self, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.0, amsgrad=False):
        Textbook.__init__(self, lr)
        self.betas, self.eps, self.decay, self.amsgrad = betas, eps, weight_decay, amsgrad

    def update(self, w, g, s):
        (b1, b2), t = self.betas, self.t
        g = g + self.decay * w
        m = s["m"] = b1 * s.get("m", 0) + (1 - b1) * g
        v = s["v"] = b2 * s.get("v", 0) + (1 - b2) * g * g
        if self.amsgrad:
            v = s["peak"] = np.maximum(s.get("peak", 0), v)
        m, v = m / (1 - b1**t), v / (1 - b2**t)
        return w - self.lr * m / (np.sqrt(v) + self.eps)


class AdamW(Textbook):
    def __init__(self, learning_rate=1e-3, b1=0.9, b2=0.999, epsilon=1e-8, weight_decay=0.01):
        Textbook.__init__(self, learning_rate)
        self.b1, self.b2, self.eps, self.decay = b1, b2, epsilon, weight_decay

    def update(self, w, g, s):
        m = s["m"] = self.b1 * s.get("m", 0) + (1 - self.b1) * g
        v = s["v"] = self.b2 * s.get("v", 0) + (1 - self.b2) * g * g
        step = m / (1 - self.b1**self.t) / (np.sqrt(v / (1 - self.b2**self.t)) + self.eps)
        return w * (1 - self.lr * self.decay) - self.lr * step


class SGD(Textbook):
    def __init__(self, lr=1e-3, momentum=0.0, nesterov=False, weight_decay=0.0):
        Textbook.__init__(self, lr)
        self.momentum, self.nesterov, self.decay = momentum, nesterov, weight_decay

    def update(self, w, g, s):
        g = g + self.decay * w
        b = s["b"] = self.momentum * s.get("b", 0) + g
        return w - self.lr * (g + self.momentum * b if self.nesterov else b)


class RMSprop(Textbook):
    def __init__(self, lr=0.01, alpha=0.99, eps=1e-8):
        Textbook.__init__(self, lr)
        self.alpha, self.eps = alpha, eps

    def update(self, w, g, s):
        v = s["v"] = self.alpha * s.get("v", 0) + (1 - self.alpha) * g * g
        return w - self.lr * g / (np.sqrt(v) + self.eps)


class Adagrad(Textbook):
    def __init__(self, lr=0.01, eps=1e-10):
        Textbook.__init__(self, lr)
        self.eps = eps

    def update(self, w, g, s):
        total = s["sum"] = s.get("sum", 0) + g * g
        return w - self.lr * g / (np.sqrt(total) + self.eps)


class Adamax(Textbook):
    def __init__(self, lr=2e-3, betas=(0.9, 0.999), eps=1e-8):
        Textbook.__init__(self, lr)
        self.betas, self.eps = betas, eps

    def update(self, w, g, s):
        b1, b2 = self.betas
        m = s["m"] = b1 * s.get("m", 0) + (1 - b1) * g
        u = s["u"] = np.maximum(b2 * s.get("u", 0), abs(g) + self.eps)
        return w - self.lr / (1 - b1**self.t) * m / u


RIGHT = [Adam, AdamW, SGD, RMSprop, Adagrad, Adamax]

# Each is a class, a piece of its source, and what stands there instead.
BUGS = {
    "eps under the root": (Adam, "np.sqrt(v) + self.eps", "np.sqrt(v + self.eps)"),
    "eps before the correction": (Adam, "+ self.eps)", "+ self.eps / np.sqrt(1 - b2**t))"),
    "no bias correction": (Adam, "m / (1 - b1**t), v / (1 - b2**t)", "m, v"),
    "only the mean is corrected": (Adam, "v / (1 - b2**t)", "v"),
    "the count is off by one": (Adam, "self.betas, self.t", "self.betas, self.t + 1"),
    "the count rises per array": (
        Adam,
        "g = g + self.decay * w",
        "g = g + self.decay * w; self.t += 1",
    ),
    "the correction has no power": (Adam, "(1 - b1**t)", "(1 - b1)"),
    "the corrected mean is stored": (Adam, "m, v = m /", 'm, v = s["m"], _ = m /'),
    "betas swapped": (Adam, "(b1, b2), t", "(b2, b1), t"),
    "beta2 is ignored": (Adam, "self.betas, self.t", "(self.betas[0], 0.999), self.t"),
    "the maximum is not kept": (Adam, 'v = s["peak"] =', "v ="),
    "decay has the wrong sign": (Adam, "g + self.decay", "g - self.decay"),
    "decay lacks the rate": (AdamW, "1 - self.lr * self.decay", "1 - self.decay"),
    "decay shrinks the step too": (
        AdamW,
        "w * (1 - self.lr * self.decay) - self.lr * step",
        "(w - self.lr * step) * (1 - self.lr * self.decay)",
    ),
    "momentum is an average": (SGD, "0) + g", "0) + (1 - self.momentum) * g"),
    "Nesterov is ignored": (SGD, "g + self.momentum * b if", "b if"),
    "the mean square starts at one": (RMSprop, 's.get("v", 0)', 's.get("v", 1)'),
    "alpha weighs the new square": (RMSprop, "alpha, eps\n", "1 - alpha, eps\n"),
    "the sum is not kept": (Adagrad, 'total = s["sum"] =', "total ="),
    "the maximum has a sign": (Adamax, "abs(g)", "g"),
}


def planted(kind, right, wrong):
    source = inspect.getsource(kind)
    assert source.count(right) == 1
    scope = dict(vars(sys.modules[__name__]))
    exec(source.replace(right, wrong), scope)
    return scope[kind.__name__]

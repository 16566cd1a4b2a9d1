"""The shapes that are timed."""


def gpt(width=384, layers=6, vocabulary=50257, context=1024):
    norm = [(width,), (width,)]
    block = [*norm, *norm]
    for rows, columns in [(3, 1), (1, 1), (4, 1), (1, 4)]:
        block += [(rows * width, columns * width), (rows * width,)]
    return [(vocabulary, width), (context, width), *block * layers, *norm]


WORKLOADS = {
    "large": gpt(),  # 30M parameters in 76 tensors
    "many": [(1024,)] * 1000,
    "tiny": [(32, 16), (32,), (10, 32), (10,)],
}
LARGE = WORKLOADS["large"]
ROUNDS = {"large": 21, "many": 61, "tiny": 2001}

MODES = {
    "int8": ("float32", {"state_dtype": "int8"}),
    "int8, residual": ("bfloat16", {"state_dtype": "int8", "compensate": "int8"}),
    "int8, stochastic": ("bfloat16", {"state_dtype": "int8", "compensate": "stochastic"}),
    "bfloat16, stochastic": ("bfloat16", {"state_dtype": "bfloat16", "compensate": "stochastic"}),
}
"""The narrow ways to store a run: the dtype of the weights, and the options of the optimizer."""

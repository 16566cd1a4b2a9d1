import keras
import numpy as np

import xpoptim as xo
from xpoptim.adapters.keras import AdamW, adopt, wrap

model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1, name="head")])
model.compile(AdamW(1e-3), "mse")  # in place of keras.optimizers.AdamW
model.compile(wrap(xo.like.torch.AdamW(lr=1e-3), global_clipnorm=1.0), "mse")  # torch's numbers
model.fit(np.ones((8, 3)), np.ones(8), verbose=0)


optimizer = wrap(xo.Groups({"*.bias": xo.SGD(0.2)}, default=xo.SGD(0.1)))
optimizer.learning_rate = 0.05  # and the biases get 0.1


model.compile(keras.optimizers.Adam(1e-3), "mse")
model.fit(np.ones((8, 3)), np.ones(8), verbose=0)

opt, params, state = adopt(model)
model.compile(wrap(opt, state=state), "mse")

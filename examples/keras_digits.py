"""Train a Keras model on handwritten digits with optax's LAMB, then save it and resume.

Run it with KERAS_BACKEND=jax or KERAS_BACKEND=torch.
"""

import tempfile
from pathlib import Path

import keras
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import xpoptim as xo
from xpoptim.adapters.keras import wrap

images, labels = load_digits(return_X_y=True)
x, x_test, y, y_test = train_test_split(images / 16, labels, random_state=0)

keras.utils.set_random_seed(0)
model = keras.Sequential(
    [keras.Input((64,)), keras.layers.Dense(64, "relu"), keras.layers.Dense(10, "softmax")]
)
opt = xo.Groups({"*.bias": xo.like.optax.adam(0.01)}, default=xo.like.optax.lamb(0.05))
model.compile(wrap(opt), "sparse_categorical_crossentropy")
model.fit(x, y, batch_size=len(x) // 3, epochs=10, verbose=0)

with tempfile.TemporaryDirectory() as folder:
    model.save(Path(folder) / "digits.keras")
    model = keras.saving.load_model(Path(folder) / "digits.keras")

model.optimizer.learning_rate = 0.025  # halves the biases' rate too
model.fit(x, y, batch_size=len(x) // 3, epochs=20, verbose=0)
predicted = model.predict_on_batch(x_test).argmax(axis=1)
print(f"test accuracy: {(predicted == y_test).mean():.1%}")

import tensorflow as tf
import xpoptim as xo
from xpoptim.adapters import tensorlayer as optimizers

model = tf.Module()
model.w = tf.Variable(tf.ones(3), constraint=tf.nn.relu)
model.optimizer = optimizers.wrap(xo.AdamW(0.1))


@tf.function(jit_compile=True)
def train_step():
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(tf.square(model.w + 1))
    model.optimizer.apply_gradients([(tape.gradient(loss, model.w), model.w)])


for _ in range(20):
    train_step()
    model.optimizer.learning_rate *= 0.99  # the graph follows
assert model.w.numpy().max() == 0
tf.train.Checkpoint(model=model).save("checkpoint")


import tensorflow as tf
import xpoptim as xo

opt, params = xo.Clipped(xo.Lion(0.25), 1.0), {"w": tf.Variable(tf.ones(3))}
state = opt.init(params)


@tf.function
def train_step(grads):
    opt.step(params, grads, state, inplace=True)


train_step({"w": tf.ones(3)})
xo.save("run.safetensors", opt, params, state)

import mlx.core as mx
import mlx.nn as nn
import xpoptim as xo

model, x = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1)), mx.random.normal((64, 4))
gradient = nn.value_and_grad(model, lambda: nn.losses.mse_loss(model(x), x[:, :1] * x[:, 1:2]))

opt = xo.AdamW(0.03)
state = opt.init(model.trainable_parameters())
for _ in range(200):
    loss, grads = gradient()
    params, state = opt.step(model.trainable_parameters(), grads, state)
    model.update(params)
    mx.eval(params, state)  # MLX is lazy: without this the graph grows
assert loss < 0.1


import paddle
import xpoptim as xo
from xpoptim.adapters import tensorlayer as optimizers

model, x = paddle.nn.Linear(4, 1), paddle.randn((64, 4))
optimizer = optimizers.wrap(xo.AdamW(0.1))
for _ in range(100):
    loss = paddle.nn.functional.mse_loss(model(x), x[:, :1])
    grads = optimizer.gradient(loss, model.parameters())
    optimizer.apply_gradients(zip(grads, model.parameters()))
assert loss < 0.01


import ndonnx
import numpy as np
import onnxruntime
import xpoptim as xo

opt, w = xo.Adam(0.1), np.ones(3, "float32")
first = opt.init(w)
values = {"w": w, "step": first["step"], "counts": first["counts"], **first["slots"][""]}

inputs = {
    name: ndonnx.argument(shape=x.shape, dtype=getattr(ndonnx, x.dtype.name))
    for name, x in (values | {"grad": w}).items()
}
slots = {name: inputs[name] for name in first["slots"][""]}
state = {"step": inputs["step"], "counts": inputs["counts"], "slots": {"": slots}}
new, state = opt.step(inputs["w"], inputs["grad"], state)
outputs = {"w": new, "step": state["step"], "counts": state["counts"], **state["slots"][""]}
model = ndonnx.build(inputs, {f"new_{name}": x for name, x in outputs.items()})

session = onnxruntime.InferenceSession(model.SerializeToString())
for _ in range(100):
    values = dict(zip(outputs, session.run(None, values | {"grad": 2 * values["w"]})))
assert abs(values["w"]).max() < 0.01

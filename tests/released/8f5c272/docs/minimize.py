import numpy as np
import xpoptim as xo

t = np.linspace(0, 1, 50)
measured = 3 * np.exp(-2 * t)


def value_and_grad(p):
    decay = np.exp(-p["rate"] * t)
    error = p["size"] * decay - measured
    grads = {"size": 2 * error @ decay, "rate": -2 * p["size"] * error @ (t * decay)}
    return error @ error, grads


start = {"size": np.array(1.0), "rate": np.array(0.0)}
result = xo.minimize(value_and_grad, start)
assert result.converged and abs(result.params["rate"] - 2) < 1e-5


import torch

model, x, y = torch.nn.Linear(3, 1), torch.randn(20, 3), torch.randn(20, 1)


def loss_and_grads(p):
    loss = (torch.func.functional_call(model, p, x) - y).square().mean()
    return loss, torch.autograd.grad(loss, p)


model.load_state_dict(xo.minimize(loss_and_grads, dict(model.named_parameters())).params)


part = xo.minimize(value_and_grad, start, max_steps=3)
xo.save("fit.safetensors", xo.LBFGS(), part.params, part.state)
opt, params, state = xo.load("fit.safetensors", like=start)
assert xo.minimize(value_and_grad, params, opt, state=state).value == result.value

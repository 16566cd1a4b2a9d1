"""One unchanged PyTorch training loop, with torch's AdamW and with four optimizers of xpoptim."""

import torch

import xpoptim as xo
import xpoptim.adapters.torch as optim

STEPS = 100


class SignMomentum(xo.Rule):
    lr: xo.Scalar = 1e-3
    momentum: xo.Scalar = 0.9

    def slots(self, xp, param):
        return {"m": xp.zeros_like(param)}

    def update(self, xp, param, grad, t, m):
        m = self.momentum * m + (1 - self.momentum) * grad
        return -self.lr * xp.sign(m), {"m": m}


OPTIMIZERS = {
    "torch.optim.AdamW": lambda model: torch.optim.AdamW(model.parameters()),
    "the drop-in AdamW": lambda model: optim.AdamW(model.parameters()),
    "LAMB": lambda model: optim.LAMB(model.parameters()),
    "Keras's RMSprop": lambda model: optim.wrap(xo.like.keras.RMSprop(), model.parameters()),
    "a rule of our own": lambda model: optim.wrap(SignMomentum(), model.parameters()),
}


def train(make_optimizer):
    """Fit a curve, and return the loss at each step."""
    torch.manual_seed(0)
    x = torch.randn(256, 2)
    y = (2 * x[:, :1]).sin() * x[:, 1:]
    model = torch.nn.Sequential(torch.nn.Linear(2, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1))
    optimizer = make_optimizer(model)
    scheduler = optim.lr_scheduler.OneCycleLR(optimizer, max_lr=0.02, total_steps=STEPS)
    losses = []
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
        scheduler.step()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    print(f"{'optimizer':20}{'first loss':>12}{'last loss':>12}")
    for name, make_optimizer in OPTIMIZERS.items():
        losses = train(make_optimizer)
        print(f"{name:20}{losses[0]:12.5f}{losses[-1]:12.5f}")

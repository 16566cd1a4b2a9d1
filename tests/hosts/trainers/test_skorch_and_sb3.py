"""The torch adapter's classes in libraries that make the optimizer themselves."""

import pickle

import numpy as np
import torch
from skorch import NeuralNetRegressor
from stable_baselines3 import PPO

import xpoptim as xo
import xpoptim.adapters.torch as optim


class Plain(xo.Descent):
    """A user's rule."""

    def descend(self, xp, param, grad, t):
        return -self.lr * grad, {}


def fitted(kind):
    torch.manual_seed(0)
    x = np.random.default_rng(0).normal(size=(32, 3)).astype("float32")
    net = NeuralNetRegressor(
        torch.nn.Linear(3, 3),
        optimizer=kind,
        optimizer__weight_decay=0.5,
        optimizer__param_groups=[("bias", {"weight_decay": 0})],
        lr=0.1,
        max_epochs=3,
        train_split=None,
        verbose=0,
    ).fit(x, 2 * x)
    net = pickle.loads(pickle.dumps(net)).set_params(lr=0.05)
    return net.partial_fit(x, 2 * x).module_.state_dict()


def test_skorch_takes_a_user_s_rule_with_decay_groups():
    torch.testing.assert_close(fitted(optim.as_class(Plain())), fitted(torch.optim.SGD))


def test_a_linear_schedule_may_overshoot_zero():
    def learned(kind):
        options = {"n_steps": 32, "batch_size": 32, "n_epochs": 1, "seed": 0}
        options |= {"policy_kwargs": {"optimizer_class": kind}}
        policy = (
            PPO("MlpPolicy", "CartPole-v1", lambda left: 1e-2 * left, **options).learn(100).policy
        )
        assert policy.optimizer.param_groups[0]["lr"] < 0
        return policy.state_dict()

    torch.testing.assert_close(learned(optim.AdamW), learned(torch.optim.AdamW))

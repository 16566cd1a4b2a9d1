import torch
import xpoptim.adapters.torch as optim

model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.Linear(256, 1)).bfloat16()
optimizer = optim.AdamW(model.parameters(), 1e-3, state_dtype="int8", compensate="stochastic")


import xpoptim as xo

opt, params = xo.AdamW(), {"w": torch.ones(256, 256)}
state = opt.init(params)
state = opt.init(params, state=state, state_dtype="int8")
state = opt.init(params, state=state, state_dtype="float32")


options = {"lr": 1e-3, "state_dtype": "int8", "compensate": "stochastic"}
named = list(model.named_parameters())
matrices = {p: optim.AdamW([(name, p)], **options) for name, p in named if p.ndim > 1}
vectors = optim.AdamW([(name, p) for name, p in named if p.ndim <= 1], **options)


def step_and_free(param):
    matrices[param].step()
    param.grad = None


for param in matrices:
    param.register_post_accumulate_grad_hook(step_and_free)

for x in torch.randn(3, 8, 256, dtype=torch.bfloat16):
    model(x).square().mean().backward()
    vectors.step()
    vectors.zero_grad()

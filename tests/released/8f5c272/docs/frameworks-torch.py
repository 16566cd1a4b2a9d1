import torch
import xpoptim.adapters.torch as optim  # was: import torch.optim as optim

model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
optimizer = optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0.1)
scheduler = optim.lr_scheduler.OneCycleLR(optimizer, max_lr=0.01, total_steps=100)
for _ in range(10):
    optimizer.zero_grad()
    model(torch.randn(16, 4)).square().mean().backward()
    optimizer.step()
    scheduler.step()


import xpoptim as xo

optimizer = optim.wrap(xo.like.keras.RMSprop(learning_rate=1e-3), model.parameters())

opt = xo.Groups(by_ndim={2: xo.Muon(0.02)}, default=xo.AdamW(3e-4, weight_decay=0))
optimizer = optim.wrap(xo.Clipped(opt, max_norm=1.0), model.named_parameters())
assert [group["lr"] for group in optimizer.param_groups] == [0.02, 3e-4]


Averaged = optim.as_class(xo.EMA(xo.AdamW(), decay=0.99))
optimizer = Averaged(model.parameters(), lr=3e-4, betas=(0.9, 0.95))


optimizer = optim.ScheduleFreeAdamW(model.parameters(), lr=2.5e-3)
model(torch.randn(16, 4)).square().mean().backward()
optimizer.step()

optimizer.eval()  # the parameters hold the weights to evaluate and ship
loss = model(torch.randn(16, 4)).square().mean()
optimizer.train()  # and the training weights again, bit for bit


native = torch.optim.Adam(model.parameters(), lr=1e-2)
native.step()

opt, params, state = optim.adopt(model, native)  # ready for opt.step or xo.save
optimizer = optim.wrap(opt, model.named_parameters(), state=state)  # and back


assert xo.like.torch.Adam(3e-4, betas=(0.9, 0.95)) == xo.Adam(3e-4, beta2=0.95)

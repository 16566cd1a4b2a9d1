import xpoptim as xo
from xpoptim import schedules

opt = xo.AdamW(
    schedules.warmup(schedules.cosine(3e-4, steps=9_000), steps=1_000),
    beta1=lambda step: 0.9 - 0.1 / (1 + step),
)


optax, keras, torch = xo.like.optax, xo.like.keras, xo.like.torch

opt = optax.adamw(optax.warmup_cosine_decay_schedule(0, 1e-3, warmup_steps=100, decay_steps=1_000))
opt = keras.Adam(keras.schedules.ExponentialDecay(1e-3, decay_steps=1_000, decay_rate=0.5))
opt = torch.lr_scheduler.OneCycleLR(torch.AdamW(), max_lr=1e-3, total_steps=1_000)
assert opt.beta1(0) == 0.95  # it cycles the momentum too

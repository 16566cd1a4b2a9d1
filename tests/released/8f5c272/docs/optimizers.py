import xpoptim as xo

lars_then_adam = xo.LARS(inner=xo.Adam(1e-3), trust_coefficient=0.01)
muon_for_matrices = xo.Groups({"embed*": xo.AdamW()}, by_ndim={2: xo.Muon()}, default=xo.AdamW())

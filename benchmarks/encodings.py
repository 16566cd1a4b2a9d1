"""Ways to keep Adam's moments in 8 bits, each fed the gradients of one real run.

An encoding is judged by how far its steps are from those of float32 moments. The matrices go in
twice, as torch and as Flax lay them out, since that decides which elements share a block. In
every encoding, a block without negative values has 255 levels, and rounds none to zero.
"""

from functools import partial

import torch

from examples.char_transformer import BATCH, Transformer, load_text, row

STEPS, BLOCK = 2000, 16


def nearest(x):
    return x.round()


def at_random(x):
    return (x + torch.rand_like(x)).floor()


def spaced(power, rounded, x):
    """Return what is left of blocks on even steps of |x| to some power, up to their largest."""
    signed = (x < 0).any(1, keepdim=True)
    levels = torch.where(signed, 127, 255)
    largest = x.abs().amax(1, keepdim=True).clamp_min(1e-38)
    lower = (levels * (x.abs() / largest) ** power).floor()
    low, high = (largest * (code / levels) ** (1 / power) for code in (lower, lower + 1))
    kept = low + (high - low) * rounded((x.abs() - low) / (high - low))
    return x.sign() * kept.maximum(largest / levels ** (1 / power) * ~signed)


def floating(digits, rounded, x):
    """Return what is left of blocks of floats with so many bits of mantissa."""
    signed = (x < 0).any(1, keepdim=True)
    spacing = torch.exp2(torch.frexp(x).exponent - 1.0 - digits).clamp_min(1e-37)
    kept = rounded(x.abs() / spacing) * spacing
    top = 2 * (torch.frexp(kept.amax(1, keepdim=True)).exponent / 2).ceil()
    least = torch.exp2(top - torch.where(signed, 128, 256) / 2**digits)
    return x.sign() * torch.where(kept < least, least * ~signed, kept)


ENCODINGS = {
    "linear, nearest": partial(spaced, 1, nearest),
    "linear, at random": partial(spaced, 1, at_random),
    "square root, nearest": partial(spaced, 0.5, nearest),
    "square root, at random": partial(spaced, 0.5, at_random),
    "float with 3 bits, nearest": partial(floating, 3, nearest),
    **{f"float with {n} bits, at random": partial(floating, n, at_random) for n in (2, 3, 4, 5)},
}


def gradients():
    """Yield the gradients of the matrices at each step of a run, in blocks."""
    torch.manual_seed(0)
    model, text = Transformer(), load_text()[0]
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    watched = [model.characters, model.blocks[0].qkv.weight, model.head.weight]
    for rows in torch.randint(len(text), (STEPS, BATCH)):
        optimizer.zero_grad()
        model(text[rows]).backward()
        yield torch.cat([x.reshape(-1, BLOCK) for w in watched for x in (w.grad, w.grad.T)])
        optimizer.step()


def main():
    encodings = {"float32": lambda x: x} | ENCODINGS
    moments, steps = dict.fromkeys(encodings, (0, 0)), {name: [] for name in encodings}
    for t, grad in enumerate(gradients(), 1):
        for name, stored in encodings.items():
            m, v = moments[name]
            m, v = 0.9 * m + 0.1 * grad, 0.999 * v + 0.001 * grad * grad
            moments[name] = stored(m), stored(v)
            if t > STEPS // 2 and t % 10 == 0:
                steps[name].append(m / ((v / (1 - 0.999**t)).sqrt() + 1e-8))
    exact = torch.stack(steps.pop("float32"))
    row("Encoding", "Error of a step", "Elements whose steps are off by half", "Largest step")
    row(*["---"] * 4)
    for name, found in steps.items():
        found = torch.stack(found)
        ratios = (found.norm(dim=0) / exact.norm(dim=0))[exact.norm(dim=0) > 0]
        off = ((ratios > 1.5) | (ratios < 1 / 1.5)).float().mean()
        error, peak = (found - exact).norm() / exact.norm(), found.abs().max() / exact.abs().max()
        row(name, f"{error:.1%}", f"{off:.2%}", f"{peak:.2f}×")


if __name__ == "__main__":
    main()

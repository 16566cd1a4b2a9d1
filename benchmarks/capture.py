"""What only a GPU can check: a real CUDA graph, and a loss scaler that waits for nothing."""

import torch

from xpoptim.adapters import torch as optim


def _pair(device, **options):
    ours, theirs = (torch.linspace(-1, 1, 70_001, device=device) for _ in range(2))
    ours.grad, theirs.grad = torch.cos(9 * ours), torch.cos(9 * theirs)
    lr = torch.tensor(0.1, device=device)
    return ours, optim.AdamW([ours], lr, **options), theirs, torch.optim.AdamW([theirs], 0.1)


def replays(device="cuda"):
    ours, optimizer, theirs, peer = _pair(device, capturable=True)
    optimizer.step()
    peer.step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        optimizer.step()
    for rate in (0.05, 0.02, 0.2):
        optimizer.param_groups[0]["lr"].fill_(rate)
        peer.param_groups[0]["lr"] = rate
        graph.replay()
        peer.step()
    torch.testing.assert_close(ours, theirs)
    assert optimizer.state[ours]["step"] == 4


def scales(device="cuda"):
    ours, optimizer, theirs, peer = _pair(device, fused=True)
    scaler = torch.amp.GradScaler(device)
    for step, factor in enumerate([1.0, torch.inf, 1.0]):
        ours.grad = scaler.scale(factor * theirs.grad)
        torch.cuda.set_sync_debug_mode("error" if step else "default")  # the first one probes
        try:
            scaler.step(optimizer)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        scaler.update()
    peer.step()
    peer.step()
    torch.testing.assert_close(ours, theirs)


if __name__ == "__main__":
    replays()
    scales()

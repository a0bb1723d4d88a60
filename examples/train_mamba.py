"""Train a small Mamba-2 to recall the token that it saw a few steps ago.

python examples/train_mamba.py
mlx.launch --backend ring -n 2 python examples/train_mamba.py    # two ranks average their gradients
"""

import argparse

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
from mlx.utils import tree_flatten

from mlxbridge import ssm

VOCABULARY, WIDTH, HEADS, STATE, DELAY = 8, 32, 4, 8, 5


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(WIDTH)
        self.project = nn.Linear(WIDTH, 2 * WIDTH + 2 * STATE + HEADS)
        self.taps = 0.5 * mx.random.normal((WIDTH + 2 * STATE, 4))
        self.a_log = mx.zeros(HEADS)
        self.out = nn.Linear(WIDTH, WIDTH)

    def __call__(self, hidden: mx.array) -> mx.array:
        gate, dt, mixed = mx.split(self.project(self.norm(hidden)), [WIDTH, WIDTH + HEADS], axis=-1)
        mixed, _ = ssm.causal_conv1d(mixed, self.taps, activation="silu")
        x, b, c = mx.split(mixed, [WIDTH, WIDTH + STATE], axis=-1)
        y, _ = ssm.ssm_scan(mx.unflatten(x, -1, (HEADS, -1)), -mx.exp(self.a_log), b, c, nn.softplus(dt))
        return hidden + self.out((y.flatten(-2) + x) * nn.silu(gate))


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small Mamba-2 on a recall task.")
    parser.add_argument("--steps", type=int, default=75)
    steps = parser.parse_args().steps

    world = mx.distributed.init()
    mx.random.seed(0)  # The same weights on every rank...
    model = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), Block(), Block(), nn.Linear(WIDTH, VOCABULARY))
    mx.random.seed(1 + world.rank())  # ...and different data.
    optimizer = optim.Adam(learning_rate=1e-2)

    def loss_of(tokens: mx.array) -> mx.array:
        return nn.losses.cross_entropy(model(tokens)[:, DELAY:], tokens[:, :-DELAY]).mean()

    for step in range(1, steps + 1):
        loss, grads = nn.value_and_grad(model, loss_of)(mx.random.randint(0, VOCABULARY, (4, 64)))
        optimizer.update(model, nn.average_gradients(grads))
        mx.eval(model.parameters(), optimizer.state)
        if world.rank() == 0 and (step == 1 or step % 25 == 0):
            print(f"step {step}: loss {loss.item():.3f}", flush=True)

    checksum = sum(mx.abs(weights).sum().item() for _, weights in tree_flatten(model.parameters()))
    print(
        f"rank {world.rank()} of {world.size()}: final loss {loss.item():.3f}, weight checksum {checksum:.3f}"
    )


if __name__ == "__main__":
    main()

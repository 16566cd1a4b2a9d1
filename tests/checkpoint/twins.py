"""The same two small models in torch, Flax and Keras, each written as its own users would."""

import keras
import torch
from flax import nnx
from keras import layers
from torch import nn

CLASSES, TOKENS, LENGTH, WIDTH, HEADS = 5, 11, 6, 8, 2


class TorchConvNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 3, 3, bias=False)  # every axis is equally long
        self.norm = nn.BatchNorm2d(3)
        self.blocks = nn.ModuleList([nn.Conv2d(3, 4, (3, 2)), nn.Conv2d(4, 4, 1)])
        self.hidden = nn.Linear(4 * 2 * 3, 24)  # square, and on a flattened image
        self.head = nn.Linear(24, CLASSES)

    def forward(self, x):
        x = self.norm(self.stem(x.permute(0, 3, 1, 2))).tanh()
        for block in self.blocks:
            x = block(x).tanh()
        return self.head(self.hidden(x.flatten(1)).tanh())


class FlaxConvNet(nnx.Module):
    def __init__(self):
        made = {"padding": "VALID", "rngs": (rngs := nnx.Rngs(1))}
        self.stem = nnx.Conv(3, 3, (3, 3), use_bias=False, **made)
        self.norm = nnx.BatchNorm(3, momentum=0.9, rngs=rngs)
        self.blocks = nnx.List([nnx.Conv(3, 4, (3, 2), **made), nnx.Conv(4, 4, (1, 1), **made)])
        self.hidden = nnx.Linear(24, 24, rngs=rngs)
        self.head = nnx.Linear(24, CLASSES, rngs=rngs)

    def __call__(self, x):
        x = nnx.tanh(self.norm(self.stem(x)))
        for block in self.blocks:
            x = nnx.tanh(block(x))
        return self.head(nnx.tanh(self.hidden(x.reshape(len(x), -1))))


def keras_conv_net():
    return keras.Sequential(
        [
            keras.Input((6, 6, 3)),
            layers.Conv2D(3, 3, use_bias=False, name="stem"),
            layers.BatchNormalization(momentum=0.9, epsilon=1e-5, name="norm"),
            layers.Activation("tanh"),
            layers.Conv2D(4, (3, 2), activation="tanh", name="blocks_0"),
            layers.Conv2D(4, 1, activation="tanh", name="blocks_1"),
            layers.Flatten(),
            layers.Dense(24, activation="tanh", name="hidden"),
            layers.Dense(CLASSES, name="head"),
        ]
    )


class TorchTransformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(TOKENS, WIDTH)
        self.pos_embed = nn.Parameter(torch.randn(1, LENGTH, WIDTH))
        self.norm = nn.LayerNorm(WIDTH, eps=1e-6)
        self.attn = nn.MultiheadAttention(WIDTH, HEADS, batch_first=True)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 16), nn.Tanh(), nn.Linear(16, WIDTH))
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, x):
        x = self.embed(x) + self.pos_embed
        y = self.norm(x)
        x = x + self.attn(y, y, y)[0]
        return self.head((x + self.mlp(x)).mean(1))


class FlaxTransformer(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(1)
        self.embed = nnx.Embed(TOKENS, WIDTH, rngs=rngs)
        self.pos_embed = nnx.Param(rngs.normal((1, LENGTH, WIDTH)))
        self.norm = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.attn = nnx.MultiHeadAttention(HEADS, WIDTH, decode=False, rngs=rngs)
        self.drop = nnx.Dropout(0.0, rngs=rngs)
        self.mlp = nnx.Sequential(
            nnx.Linear(WIDTH, 16, rngs=rngs), nnx.tanh, nnx.Linear(16, WIDTH, rngs=rngs)
        )
        self.head = nnx.Linear(WIDTH, CLASSES, rngs=rngs)

    def __call__(self, x):
        x = self.embed(x) + self.pos_embed
        x = x + self.drop(self.attn(self.norm(x)))
        return self.head((x + self.mlp(x)).mean(1))


class KerasTransformer(keras.Model):
    def __init__(self):
        super().__init__()
        self.embed = layers.Embedding(TOKENS, WIDTH)
        self.pos_embed = self.add_weight(shape=(1, LENGTH, WIDTH), name="pos_embed")
        self.norm = layers.LayerNormalization(epsilon=1e-6)
        self.attn = layers.MultiHeadAttention(HEADS, WIDTH // HEADS)
        self.mlp = keras.Sequential(
            [layers.Dense(16), layers.Activation("tanh"), layers.Dense(WIDTH)]
        )
        self.head = layers.Dense(CLASSES)
        self(keras.ops.zeros((1, LENGTH), "int32"))

    def call(self, x):
        x = self.embed(x) + self.pos_embed
        y = self.norm(x)
        x = x + self.attn(y, y)
        return self.head(keras.ops.mean(x + self.mlp(x), 1))

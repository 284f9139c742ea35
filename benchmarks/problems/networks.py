"""The Flax networks, data sets and training loop behind the first-order benchmarks."""

import gzip
import pydoc_data.topics
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split


class Data(NamedTuple):
    """Inputs with a class for each example, or for each position of a text."""

    train_inputs: jax.Array
    train_labels: jax.Array
    test_inputs: jax.Array
    test_labels: jax.Array


def digits() -> Data:
    """The 8 by 8 handwritten digits of Alpaydin and Kaynak, which ship with scikit-learn."""
    images, labels = load_digits(return_X_y=True)
    images = (images / 16).astype(np.float32).reshape(-1, 8, 8, 1)
    split = train_test_split(images, labels.astype(np.int32), test_size=0.25, random_state=0)
    return Data(*(jnp.asarray(split[index]) for index in (0, 2, 1, 3)))


def mnist(folder: Path | str) -> Data:
    """MNIST (LeCun, Cortes and Burges) from a folder of the four idx files, gzipped or not."""
    arrays = []
    for part in ("train", "t10k"):
        images = _read_idx(Path(folder), f"{part}-images-idx3-ubyte")
        labels = _read_idx(Path(folder), f"{part}-labels-idx1-ubyte")
        arrays += [images[..., None].astype(np.float32) / 255, labels.astype(np.int32)]
    return Data(*map(jnp.asarray, arrays))


def _read_idx(folder: Path, name: str) -> np.ndarray:
    if (folder / name).is_file():
        content = (folder / name).read_bytes()
    elif (folder / f"{name}.gz").is_file():
        content = gzip.decompress((folder / f"{name}.gz").read_bytes())
    else:
        raise FileNotFoundError(f"{folder} holds neither {name} nor {name}.gz.")
    if content[:3] != b"\0\0\x08":
        raise ValueError(f"{folder / name} is not an idx file of bytes.")
    shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
    return np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape)


def python_reference(length: int = 32) -> Data:
    """Next-character prediction on the language reference that ships with Python."""
    topics = [text for _, text in sorted(pydoc_data.topics.topics.items())]
    # Topics share paragraphs, which would otherwise leak into the test set.
    paragraphs = dict.fromkeys(" ".join(p.split()) for text in topics for p in text.split("\n\n"))
    text = np.frombuffer("\n".join(paragraphs).encode("ascii", "ignore"), np.uint8)
    rows = text[: text.size - text.size % (length + 1)].reshape(-1, length + 1).astype(np.int32)
    train, test = map(jnp.asarray, train_test_split(rows, test_size=0.1, random_state=0))
    return Data(train[:, :-1], train[:, 1:], test[:, :-1], test[:, 1:])


class Perceptron(nn.Module):
    """On MNIST, the 784-128-64-10 network of the AdaptiveMomentum report."""

    widths: Sequence[int] = (128, 64)

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        x = images.reshape(len(images), -1)
        for width in self.widths:
            x = nn.relu(nn.Dense(width)(x))
        return nn.Dense(10)(x)


class ConvNet(nn.Module):
    """Two strided convolutions and two dense layers."""

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        x = images
        for channels in (8, 16):
            x = nn.relu(nn.Conv(channels, (3, 3), strides=2)(x))
        return Perceptron(widths=(64,))(x)


class Transformer(nn.Module):
    """A causal, pre-norm transformer over ASCII characters by default."""

    width: int = 64
    depth: int = 2
    vocabulary: int = 128

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        length = tokens.shape[-1]
        x = nn.Embed(self.vocabulary, self.width)(tokens)
        x += nn.Embed(length, self.width)(jnp.arange(length))
        mask = nn.make_causal_mask(tokens)
        for _ in range(self.depth):
            x += nn.MultiHeadAttention(num_heads=4)(nn.LayerNorm()(x), mask=mask)
            x += nn.Dense(self.width)(nn.gelu(nn.Dense(4 * self.width)(nn.LayerNorm()(x))))
        return nn.Dense(self.vocabulary)(nn.LayerNorm()(x))


class Run(NamedTuple):
    """A training run between two steps."""

    params: Any
    opt_state: optax.OptState
    key: jax.Array


class Trainer(NamedTuple):
    """Pure functions that train `model`, to be wrapped in `jit` or `vmap` by the caller."""

    model: nn.Module
    optimizer: optax.GradientTransformation
    batch_size: int = 64

    def init(self, data: Data, seed: int | jax.Array) -> Run:
        """The seed alone sets the weights and the batches, so runs with one seed are paired."""
        weights_key, batches_key = jax.random.split(jax.random.key(seed))
        params = self.model.init(weights_key, data.train_inputs[:1])
        return Run(params, self.optimizer.init(params), batches_key)

    def step(self, run: Run, inputs: jax.Array, labels: jax.Array) -> Run:
        """One update on one batch."""
        grads = jax.grad(lambda p: _loss(self.model.apply(p, inputs), labels))(run.params)
        updates, opt_state = self.optimizer.update(grads, run.opt_state, run.params)
        return Run(optax.apply_updates(run.params, updates), opt_state, run.key)

    def epoch(self, run: Run, data: Data) -> Run:
        """One shuffled pass in whole batches."""
        key, order_key = jax.random.split(run.key)
        steps = self.steps_per_epoch(data)
        order = jax.random.permutation(order_key, len(data.train_labels))
        batches = order[: steps * self.batch_size].reshape(steps, self.batch_size)

        def on_batch(run: Run, rows: jax.Array) -> tuple[Run, None]:
            return self.step(run, data.train_inputs[rows], data.train_labels[rows]), None

        return jax.lax.scan(on_batch, run._replace(key=key), batches)[0]

    def steps_per_epoch(self, data: Data) -> int:
        return len(data.train_labels) // self.batch_size

    def evaluate(self, params: Any, data: Data) -> tuple[jax.Array, jax.Array]:
        """Test loss and test accuracy."""
        logits: Any = self.model.apply(params, data.test_inputs)
        return _loss(logits, data.test_labels), jnp.mean(logits.argmax(-1) == data.test_labels)


def _loss(logits: Any, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def digits_accuracy(
    optimizer: optax.GradientTransformation, epochs: int = 40, seed: int = 0
) -> float:
    """Test accuracy of a small network trained on scikit-learn's digits, in a few seconds."""
    trainer = Trainer(Perceptron(), optimizer)

    @jax.jit
    def accuracy(data: Data) -> jax.Array:
        start = trainer.init(data, seed)
        run = jax.lax.fori_loop(0, epochs, lambda _, run: trainer.epoch(run, data), start)
        return trainer.evaluate(run.params, data)[1]

    return float(accuracy(digits()))

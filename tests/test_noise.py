"""A function's own noise becomes an input, and gives what the function would have drawn."""

import threading
from functools import partial

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from parity import assert_close

import mlxbridge
from mlxbridge import draw_noise, with_noise_input

X = mx.linspace(0.1, 0.9, 12).reshape(3, 4)
random = mx.random

DRAWS = {
    "normal": lambda x: x + random.normal(x.shape),
    "normal with a mean and a scale": lambda x: random.normal(x.shape, mx.float32, x, 0.5, None, mx.cpu),
    "normal in half precision": lambda x: x + random.normal(shape=[4], dtype=mx.float16, key=None),
    "a scalar": lambda x: x * random.uniform(),
    "uniform between arrays": lambda x: random.uniform(-x, 2, x.shape),
    "bernoulli": lambda x: x * random.bernoulli(x) + random.bernoulli(0.3, (4,)),
    "randint": lambda x: x + random.randint(-3, 5, x.shape),
    "gumbel": lambda x: x + random.gumbel(x.shape),
    "dropout": nn.Dropout(0.25),
    "one with a key of its own": lambda x: x + random.normal((4,), key=random.key(3)) * random.normal((4,)),
    "one that is not used": lambda x: (random.normal((5,)), x + random.normal((4,)))[1],
    "an empty one": lambda x: x + random.normal((0,)).sum() + random.normal((4,)),
    "under a gradient": mx.grad(lambda x: mx.sin(x * random.normal(x.shape)).sum()),
    "under vmap": mx.vmap(lambda x: x + random.normal(x.shape)),
}


@pytest.mark.parametrize("name", DRAWS)
def test_a_saved_program_gives_what_the_function_draws_from_the_same_seed(name, tmp_path):
    noisy = with_noise_input(DRAWS[name])
    mlxbridge.convert(noisy, X, noise=draw_noise(noisy, X)).save(tmp_path / "noisy.mlpackage")
    program = mlxbridge.load(tmp_path / "noisy.mlpackage")
    for seed, fn in enumerate([noisy, program, program["main"]]):
        random.seed(seed)
        expected = DRAWS[name](X)
        random.seed(seed)
        assert_close(fn(X, noise=draw_noise(fn, X)), expected, 1e-5)


@pytest.mark.parametrize(
    ("options", "shape"),
    [({"num_samples": 4000}, (2, 4000)), ({"shape": (4000, 2)}, (4000, 2))],
)
def test_categorical_samples_follow_their_logits(options, shape):
    random.seed(0)
    chances = np.array([[0.1, 0.6], [0.2, 0.4], [0.7, 0.0]])
    sample = with_noise_input(lambda logits: random.categorical(logits, axis=0, **options))
    logits = mx.log(mx.array(chances))
    program = mlxbridge.convert(sample, logits, noise=draw_noise(sample, logits))
    drawn = np.asarray(program(logits, noise=draw_noise(program, logits)))
    assert drawn.shape == shape
    shares = [(drawn == label).mean(shape.index(4000)) for label in range(3)]
    np.testing.assert_allclose(shares, chances, atol=0.03)


def test_a_compiled_function_neither_skips_its_noise_nor_keeps_it():
    @partial(mx.compile, inputs=random.state, outputs=random.state)
    def dither(x):
        return x + random.normal(x.shape)

    noisy = with_noise_input(lambda x: dither(x))
    for _ in range(2):
        noise = draw_noise(noisy, X)
        assert_close(noisy(X, noise=noise), X + noise["normal_0"], 1e-6)
        assert not mx.array_equal(dither(X), dither(X))


def test_a_function_that_seeds_itself_converts():
    def fixed(x):
        random.seed(7)
        return x + random.normal(x.shape)

    noisy = with_noise_input(fixed)
    noise = draw_noise(noisy, X)
    assert_close(mlxbridge.convert(noisy, X, noise=noise)(X, noise=noise), fixed(X), 1e-6)


def test_each_size_gets_its_own_noise():
    noisy = with_noise_input(DRAWS["normal"])
    sizes = {
        f"rows_{n}": mlxbridge.Example(noisy, [X[:n]], {"noise": draw_noise(noisy, X[:n])}) for n in (1, 3)
    }
    program = mlxbridge.convert_functions(sizes)
    assert [spec.name for spec in program.inputs] == ["x", "noise_normal_0"]
    assert draw_noise(program, X)["normal_0"].shape == (3, 4)
    with pytest.raises(ValueError, match="fit none"):
        draw_noise(program, X[:2])


def test_other_threads_and_the_arguments_are_left_alone():
    def in_place(x):
        thread = threading.Thread(target=lambda: elsewhere.append(random.normal((2,)).tolist()))
        thread.start()
        thread.join()
        noise = random.normal(x.shape)
        noise *= 0
        x += noise + 1
        return x

    elsewhere, x, real = [], mx.zeros(3), random.normal
    noise = draw_noise(with_noise_input(in_place), x)
    assert list(noise) == ["normal_0"] and noise["normal_0"].all()
    assert len(elsewhere) == 1 and not x.any() and random.normal is real


NOISY = with_noise_input(DRAWS["normal"])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: NOISY(X, noise={}), ValueError, "draws normal_0, which noise lacks"),
        (lambda: NOISY(X, noise={"normal_0": X[0]}), ValueError, r"must have shape \(3, 4\)"),
        (lambda: NOISY(X, noise={"normal_0": X, "normal_1": X}), ValueError, "drew 1 times, but noise has 2"),
        (lambda: with_noise_input(lambda x, noise: x), TypeError, "named noise already"),
        (lambda: draw_noise(DRAWS["normal"], X), TypeError, "result of with_noise_input"),
        (lambda: draw_noise(mlxbridge.convert(mx.exp, X), X), ValueError, "takes no noise"),
        (
            lambda: draw_noise(with_noise_input(lambda x: random.permutation(x)), X),
            mlxbridge.ConversionError,
            r"permutation, at \S+test_noise.py:\d+, cannot",
        ),
        (
            lambda: draw_noise(with_noise_input(lambda x: random.uniform(x, 1, (2,))), X),
            ValueError,
            "broadcast|shape",
        ),
    ],
)
def test_errors_name_the_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.slow
def test_the_snac_vocoder_of_mlx_audio():
    snac = pytest.importorskip("mlx_audio.codec.models.snac")
    random.seed(0)
    sizes = {"encoder_dim": 8, "decoder_dim": 32, "codebook_size": 16, "attn_window_size": None}
    model = snac.SNAC(encoder_rates=[2, 4], decoder_rates=[4, 2], vq_strides=[2, 1], **sizes).eval()
    example, codes = ([random.randint(0, 16, (1, n)) for n in (4, 8)] for _ in range(2))
    with pytest.raises(mlxbridge.ConversionError, match=r"snac/layers.py:\d+, in decoder.*with_noise_input"):
        mlxbridge.convert(model.decode, example)
    decode = with_noise_input(model.decode)
    program = mlxbridge.convert(decode, example, noise=draw_noise(decode, example))
    random.seed(1)
    expected = model.decode(codes)
    random.seed(1)
    assert_close(program(codes, noise=draw_noise(program, codes)), expected, 1e-2)

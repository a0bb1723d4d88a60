"""One package for a range of sizes: what converts, what is refused, and what the package says of itself."""

import importlib
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mil_programs import ct
from scipy import signal as scipy_signal

import mlxbridge
from mlxbridge import ConversionError, Example, Flexible, features, signal

pytestmark = pytest.mark.filterwarnings("ignore:.*(starts at|must be a multiple of)")


def normal(*shape):
    return mx.random.normal(shape, key=mx.random.key(sum(shape)))


def assert_close(got, want, tolerance=1e-4):
    assert got.shape == want.shape
    np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * np.abs(np.asarray(want)).max())


def saved(program, folder):
    """Loaded again, after coremltools has inferred the type of every op."""
    path = str(folder / "model.mlpackage")
    program.save(path)
    model = ct.models.MLModel(path, skip_model_load=True)
    loader = importlib.import_module("coremltools.converters.mil.frontend.milproto.load")
    loader.load(model.get_spec(), model.get_spec().specificationVersion, model.weights_dir)
    return mlxbridge.load(path)


def assigned(x):
    y = x + 0
    y[::2] = -x[::2]
    return y


VECTORS = {
    "mean": lambda x: x - x.mean() / 2,
    "sample variance": lambda x: x * x.var(ddof=1),
    "roots and logarithms": lambda x: x * len(x) ** -0.5 + float(np.log(len(x))),
    "ends": lambda x: x[1:] - x[:-1] + x[-1] + x[len(x) // 2],
    "strides": lambda x: x[1::7],
    "ramp": lambda x: x + mx.linspace(0, 1, len(x)),
    "countdown": lambda x: x * (len(x) - mx.arange(len(x))),
    "table from NumPy": lambda x: x * mx.array(np.cos(np.arange(len(x)))),
    "ones": lambda x: mx.concatenate([x, mx.ones(2 * len(x))]),
    "pad to a multiple": lambda x: mx.pad(x, (0, -len(x) % 48)).reshape(-1, 48).cumsum(1),
    "pad if need be": lambda x: (mx.pad(x, (0, -len(x) % 48)) if len(x) % 48 else x).reshape(-1, 48) + 1,
    "assignment": assigned,
    "argmax": lambda x: x + x.argmax(),
}


@pytest.mark.parametrize("name", VECTORS)
def test_is_right_at_sizes_that_were_not_tried(name, tmp_path):
    fn = VECTORS[name]
    program = saved(mlxbridge.convert(fn, Flexible(normal(100), {0: (2, 5000)})), tmp_path)
    for size in (2, 47, 48, 49, 96, 1234, 2399, 2400, 2401, 5000):
        assert_close(program(normal(size)), fn(normal(size)))


def attention(mask):
    mx.random.seed(0)
    layer, positions, rope = nn.Linear(16, 16), nn.Embedding(700, 16), nn.RoPE(8)

    def fn(x):
        batch, length, _ = x.shape
        q = rope(layer(x + positions(mx.arange(length))).reshape(batch, length, 2, 8).swapaxes(1, 2))
        y = mx.fast.scaled_dot_product_attention(q, q, q, scale=0.3, mask=mask(length))
        return layer(y.swapaxes(1, 2).reshape(-1, 16))

    return fn


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float16", "float32"])
def test_attention_at_any_batch_and_length(precision, tmp_path):
    def mask(length):
        """As mlx-lm does, it has three forms."""
        if length <= 20:
            return "causal" if length > 1 else None
        behind = mx.arange(length)[:, None] - mx.arange(length)
        return (behind >= 0) & (behind < 20)

    fn, example = attention(mask), Flexible(normal(2, 12, 16), {0: (1, 3), 1: (1, 700)})
    program = mlxbridge.convert(fn, example, precision=precision)
    assert program.report.size < 200_000, "a mask of 700 x 700 is stored by its diagonals"
    program = saved(program, tmp_path)
    for shape in [(1, 1, 16), (3, 1, 16), (2, 20, 16), (1, 21, 16), (3, 333, 16), (1, 700, 16)]:
        assert_close(program(normal(*shape)), fn(normal(*shape)), 1e-2 if precision == "float16" else 1e-4)


def test_a_strided_stack_starts_where_mlx_has_a_result(tmp_path):
    mx.random.seed(0)
    model = nn.Sequential(nn.Conv1d(1, 8, 10, 5), nn.GELU(), nn.Conv1d(8, 8, 3, 2), nn.Conv1d(8, 8, 3, 2))
    with pytest.warns(UserWarning, match="starts at 40"):
        program = mlxbridge.convert(model, Flexible(normal(1, 400, 1), {1: (1, 4800)}))
    program = saved(program, tmp_path)
    for size in (40, 59, 60, 1777, 4800):
        assert_close(program(normal(1, size, 1)), model(normal(1, size, 1)), 1e-2)
    for size in (39, 4801):
        with pytest.raises(ValueError, match=r"must have shape \(1, 40:4800, 1\)"):
            program(normal(1, size, 1))


def test_an_input_shorter_than_its_kernel_is_refused():
    with pytest.raises(ConversionError, match="smaller than its kernel"):
        mlxbridge.convert(nn.Conv1d(1, 1, 10, 5), normal(1, 7, 1))


@pytest.mark.slow
def test_images_of_any_even_size(tmp_path):
    mx.random.seed(0)
    net = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.ReLU(), nn.Upsample(2), nn.Conv2d(8, 3, 3, 1, 1))

    def fn(image):
        return net(image / 255) + image / 255

    pixels = np.random.default_rng(0).integers(256, size=(100, 120, 3), dtype=np.uint8)
    example = Flexible(mlxbridge.Image(pixels[:32, :48]), {1: (8, 100), 2: (8, 120)})
    program = saved(mlxbridge.convert(fn, example), tmp_path)
    assert_close(program(pixels[:70, :18]), fn(mx.array(pixels[None, :70, :18], mx.float32)), 1e-2)
    assert mlxbridge.verify(program, fn, pixels)
    with pytest.raises(ValueError, match="8:100:2"):
        program(pixels[:71])
    image = ct.utils.load_spec(str(tmp_path / "model.mlpackage")).description.input[0].type.imageType
    assert (image.height, image.width, image.imageSizeRange.widthRange.upperBound) == (32, 48, 120)


@pytest.mark.slow
def test_the_mel_front_end(tmp_path):
    librosa = pytest.importorskip("librosa")
    example = Flexible(normal(1, 4000), {1: (1, 48_000)})
    program = mlxbridge.convert(lambda x: features.mel_spectrogram(x, 16_000, 400, 160, 40), example)
    program = saved(program, tmp_path)
    for size in (400, 1599, 1600, 30_001):
        audio = np.asarray(normal(1, size), np.float64)
        want = librosa.feature.melspectrogram(y=audio, sr=16_000, n_fft=400, hop_length=160, n_mels=40)
        assert_close(program(audio), want.mT)


def test_resampling_by_a_fraction():
    program = mlxbridge.convert(
        lambda x: signal.resample_poly(x, 2, 3), Flexible(normal(500), {0: (100, 9000)})
    )
    for size in (100, 4441, 4442, 4443):
        assert_close(program(normal(size)), scipy_signal.resample_poly(np.asarray(normal(size), float), 2, 3))


@pytest.mark.parametrize(
    ("fn", "place"),
    [
        (lambda x: x * 2 if x.shape[0] == 13_579 else x + 1, "= 13579 its graph has Multiply where"),
        (lambda x: x * 2 if len(x) // 3 == 1371 else x + 1, "= 411[345] its graph has Multiply"),
        (lambda x: x * 2 if x.size % 1009 == 3 else x + 1, "its graph has Multiply"),
        (lambda x: x * 2 if 77.7 < x.size / 100 < 77.72 else x + 1, "= 7771 its graph"),
        (lambda x: x * (3 if len(x) == 4321 else 2), "a number at Multiply"),
        (lambda x: mx.clip(x, -20, 20) if len(x) < 50 else x, "the results differ"),
        (lambda x: x * mx.array(np.hanning(len(x))), "a constant at Multiply"),
        (lambda x: mx.abs(mx.fft.rfft(x[:500])), "changes with the size|its graph"),
        (lambda x: sum(x[i] for i in range(len(x))), "grows with the size, as a Python loop"),
        (lambda x: (x + 1, len(x)), "returns other Python values"),
        (lambda x: x + mx.linalg.inv(x[:1, None], stream=mx.cpu), "stays in MLX"),
    ],
)
@pytest.mark.parametrize("verify", [True, False])
def test_a_graph_that_changes_is_refused_with_the_place(fn, place, verify):
    with pytest.raises(ConversionError, match=f"({place}).*Convert fixed sizes"):
        mlxbridge.convert(fn, Flexible(normal(100), {0: (5, 20_000)}), verify=verify)


def test_a_range_past_a_table_is_refused():
    table = nn.Embedding(50, 4)
    with pytest.raises(ConversionError, match=r"cannot be traced at .* = (5[1-9]|6)"):
        mlxbridge.convert(lambda x: x + table.weight[: len(x)], Flexible(normal(9, 4), {0: (1, 64)}))
    with pytest.raises(ConversionError, match=r"cannot be traced at .* = (5[1-9]|6)"):
        mlxbridge.convert(lambda x: x + table(mx.arange(len(x))), Flexible(normal(9, 4), {0: (1, 64)}))


def test_a_name_ties_axes():
    def pair(*name):
        return [Flexible(normal(8), {0: (1, 500, *name)})] * 2

    program = mlxbridge.convert(mx.multiply, *pair("length"))
    assert_close(program(normal(30), normal(30)), normal(30) ** 2)
    with pytest.raises(ValueError, match=r"'length' must be one size, but is 30 in .* and 1 in"):
        program(normal(30), normal(1))
    with pytest.raises(ConversionError, match="give sizes that must be equal one name"):
        mlxbridge.convert(mx.multiply, *pair())
    with pytest.raises(ValueError, match="two ranges"):
        mlxbridge.convert(mx.multiply, pair("n")[0], Flexible(normal(8), {0: (1, 9, "n")}))


@pytest.mark.parametrize(
    "sizes", [{}, {2: (1, 9)}, {0: (0, 9)}, {0: (9, 9)}, {0: (5, 9)}, {0: (1, 9.5)}, {0: 9}]
)
def test_bad_ranges(sizes):
    with pytest.raises(ValueError, match=r"range|axis"):
        Flexible(normal(4), sizes)


def test_a_range_of_two_sizes():
    program = mlxbridge.convert(lambda x: x.mean(0), Flexible(normal(1, 3), {0: (1, 2)}))
    assert_close(program(normal(2, 3)), normal(2, 3).mean(0))


def test_float16_is_repaired_for_the_longest_input():
    first, second = nn.Linear(8, 8), nn.Linear(8, 8)
    first.weight, first.bias = mx.eye(8), mx.full(8, 50.0)

    def fn(x):
        y = first(x)
        return second(y.T @ y)

    program = mlxbridge.convert(fn, Flexible(normal(4, 8), {0: (1, 100_000)}))
    assert_close(program(normal(99_999, 8)), fn(normal(99_999, 8)), 1e-2)


def test_the_report_lists_what_was_checked():
    layer = nn.Linear(4, 4)
    example, other = Flexible(normal(12, 4), {0: (1, 3000, "rows")}), 300 * normal(777, 4)
    report = mlxbridge.convert(layer, example, examples=[(other,)]).report
    (tried,) = report.sizes
    assert (
        {(1,), (777,), (1023,), (1024,), (1025,), (3000,)}
        <= set(tried.run)
        <= {*tried.matched, *tried.unlike}
    )
    assert [c.name for c in report.comparisons if not c.is_probe] == ["the example", "examples[0]"]
    assert (report.ranges, report.neural_engine_share) == ({"rows": "1:3000"}, 0)
    assert "1023-1025" in str(report) and "off the Neural Engine; fixed sizes stay on it" in str(report)
    assert report.to_dict()["sizes"][0]["run"][-1] == [3000]


@pytest.mark.parametrize("compression", ["int8", "palette8"])
def test_fixed_and_flexible_functions_share_compressed_weights(compression, tmp_path):
    layer = nn.Linear(128, 128)
    examples = {
        "one": Example(layer, [normal(1, 128)]),
        "many": Example(layer, [Flexible(normal(5, 128), {0: (1, 400)})]),
    }
    program = mlxbridge.convert_functions(examples, compression=compression)
    assert program.report.size < 1.5 * 128 * 128
    assert_close(saved(program, tmp_path)(normal(77, 128)), layer(normal(77, 128)), 3e-2)


def test_ranges_are_described_as_coremltools_describes_them(tmp_path):
    torch = pytest.importorskip("torch")
    theirs = ct.convert(
        torch.jit.trace(torch.nn.ReLU().eval(), torch.zeros(2, 5)),
        inputs=[ct.TensorType("x", (2, ct.RangeDim(1, 90, 5)), np.float32)],
        outputs=[ct.TensorType("output", dtype=np.float32)],
        minimum_deployment_target=ct.target.iOS18,
        skip_model_load=True,
    ).get_spec()
    saved(mlxbridge.convert(lambda x: nn.relu(x), Flexible(normal(2, 5), {1: (1, 90)})), tmp_path)
    ours = ct.utils.load_spec(str(tmp_path / "model.mlpackage"))
    assert (ours.description.input, ours.description.output) == (
        theirs.description.input,
        theirs.description.output,
    )
    assert ours.mlProgram.functions["main"].inputs == theirs.mlProgram.functions["main"].inputs


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_random_programs(seed, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts")
    assert importlib.import_module("flexible_programs").run_case(seed).total() == 1


def test_the_share_in_float16_tells_layers_of_one_name_apart(tmp_path):
    first, second = normal(8, 24) / 3, normal(24, 24) / 5

    def fn(x):
        return mx.round(x @ first) @ second

    program = mlxbridge.convert(fn, Flexible(normal(5, 8), {0: (1, 50)}))
    later = mlxbridge.verify(saved(program, tmp_path), fn, normal(9, 8))
    assert program.report.float16_share == later.float16_share == 24 / (8 + 24)


@pytest.mark.slow
def test_verify_finds_ties_and_faults_at_a_size_that_has_other_ops(tmp_path):
    router, experts = normal(8, 4), normal(4, 9)

    def fn(x, last=mx.tanh):
        x = mx.pad(x, ((0, 1), (0, 0)))[:-1] if len(x) > 3000 else x
        return last(experts[(mx.tanh(x) @ router).argmax(-1)])

    program = saved(mlxbridge.convert(fn, Flexible(normal(9, 8), {0: (1, 20_000)})), tmp_path)
    reports = [mlxbridge.verify(program, fn, normal(size, 8)) for size in (*range(2990, 3000), 19_999)]
    assert (
        all(reports)
        and reports[-1].comparisons[0].flips
        and sum(r.comparisons[0].flips for r in reports[:-1])
    )
    wrong = mlxbridge.verify(program, lambda x: fn(x, mx.sin), normal(7, 8))
    assert wrong.first_divergence.op == "Sin"

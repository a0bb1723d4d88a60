"""Image inputs, classifiers and metadata: as coremltools writes them, and as it wrote them."""

import io
import platform

import fake_mac
import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mil_programs import ct, edit, mb
from PIL import Image

import mlxbridge
from mlxbridge.cli import main
from mlxbridge.coreml.simulator import Simulator

PIXELS = np.random.default_rng(0).integers(256, size=(2, 8, 10, 3), dtype=np.uint8)
FIRST, SECOND = map(Image.fromarray, PIXELS)
LABELS = ["red", "grün", "blue"]


def colour_of(image):
    return mx.softmax(image.mean((1, 2)) / 10, axis=-1)


def expected_colour(pixels):
    powers = np.exp(pixels.mean((0, 1)) / 10)
    return powers / powers.sum()


def spec_of(program, folder):
    program.save(folder / "m.mlpackage")
    return ct.utils.load_spec(str(folder / "m.mlpackage"))


def theirs(build, shape=(1, 3, 8, 10), layout="RGB", **options):
    return ct.convert(
        mb.program(input_specs=[mb.TensorSpec(shape)], opset_version=ct.target.iOS18)(build),
        inputs=[ct.ImageType("image", shape, color_layout=ct.colorlayout[layout])],
        minimum_deployment_target=ct.target.iOS18,
        compute_precision=ct.precision.FLOAT32,
        skip_model_load=True,
        **options,
    )


def their_classifier(labels, **options):
    def build(image):
        return mb.softmax(x=mb.mul(x=mb.reduce_mean(x=image, axes=[2, 3]), y=0.1))

    return theirs(build, classifier_config=ct.ClassifierConfig(labels), **options)


@pytest.fixture(params=["simulator", "coreml"])
def runner(request, monkeypatch, tmp_path):
    if request.param == "coreml":
        monkeypatch.setattr(platform, "system", lambda: "Darwin")
        monkeypatch.setattr(platform, "mac_ver", lambda: ("15.3.1", ("", "", ""), "arm64"))
        monkeypatch.setenv("HOME", str(tmp_path))
        fake_mac.install(monkeypatch)
    return request.param


@pytest.mark.parametrize("labels", [LABELS, [7, -1, 2**40]])
def test_a_classifier_is_written_as_coremltools_writes_one(tmp_path, labels):
    ours = spec_of(
        mlxbridge.convert(mlxbridge.Classifier(colour_of, labels), mlxbridge.Image(FIRST)), tmp_path
    )
    reference = their_classifier(labels).get_spec()
    for spec in (ours, reference):
        spec.description.ClearField("metadata")
    assert ours.description == reference.description
    functions = [spec.mlProgram.functions["main"] for spec in (ours, reference)]
    assert functions[0].inputs == functions[1].inputs
    last, wanted = (function.block_specializations["CoreML8"].operations[-1] for function in functions)
    assert (last.type, last.outputs, last.inputs["classes"]) == (
        wanted.type,
        wanted.outputs,
        wanted.inputs["classes"],
    )


def test_a_saved_classifier_labels_other_pictures(tmp_path, runner):
    classifier = mlxbridge.Classifier(colour_of, LABELS)
    mlxbridge.convert(classifier, mlxbridge.Image(FIRST)).save(tmp_path / "m.mlpackage")
    program, expected = mlxbridge.load(tmp_path / "m.mlpackage"), expected_colour(PIXELS[1])
    assert program["main"].runner == runner
    for given in (SECOND, PIXELS[1], mx.array(PIXELS[1:], mx.float32), mlxbridge.Image(SECOND)):
        label, probabilities = program(given)
        assert label == LABELS[expected.argmax()] and list(probabilities) == LABELS
        np.testing.assert_allclose(list(probabilities.values()), expected, atol=1e-5)
    assert classifier(mlxbridge.Image(SECOND))[0] == label
    assert mlxbridge.verify(program, classifier, SECOND)
    assert not mlxbridge.verify(program, lambda image: colour_of(image[..., ::-1]), SECOND)


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_a_network_on_pixels_is_float16_with_no_limit_and_no_transpose(tmp_path, mode, runner):
    mx.random.seed(0)
    network = nn.Sequential(nn.Conv2d(len(mode), 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 3))
    program = mlxbridge.convert(lambda x: network(x / 255).mean((1, 2)), mlxbridge.Image(FIRST.convert(mode)))
    assert program.report.float16_share == 1 and not program.report.limits
    spec = spec_of(program, tmp_path)
    assert (
        spec.description.input[0].type
        == theirs(lambda image: mb.relu(x=image), (1, len(mode), 8, 10), {"L": "GRAYSCALE"}.get(mode, mode))
        .get_spec()
        .description.input[0]
        .type
    )
    assert "transpose" not in [op.type for op in Simulator(tmp_path / "m.mlpackage").function.ops]
    x = mx.array(np.atleast_3d(SECOND.convert(mode))[None] / 255)
    assert mx.allclose(program(SECOND), network(x).mean((1, 2)), atol=1e-3)


def resaved(picture, **options):
    picture.save(file := io.BytesIO(), "PNG", **options)
    return Image.open(file)


def test_pictures_as_people_save_them_give_the_same_pixels():
    program = mlxbridge.convert(lambda x: x + 0, mlxbridge.Image(FIRST))
    exif = Image.Exif()
    exif[0x0112] = 6  # as a phone held upright writes it
    grey = np.asarray(SECOND.convert("L"))
    for picture, expected in [
        (resaved(SECOND.rotate(90, expand=True), exif=exif), PIXELS[1]),
        (resaved(SECOND.convert("RGBA")), PIXELS[1]),
        (resaved(SECOND.quantize()), PIXELS[1]),
        (resaved(Image.fromarray(grey.astype(np.uint16) * 257)), np.dstack([grey] * 3)),
    ]:
        np.testing.assert_array_equal(program(picture)[0], expected)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (PIXELS[0] / 255, "whole numbers from 0 to 255"),
        (FIRST.resize((4, 4)), r"shape \(1, 8, 10, 3\)"),
        (PIXELS, "one image"),
        ("photo.jpg", "Pillow image or an array"),
    ],
)
def test_what_is_not_such_an_image_is_refused(given, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mlxbridge.convert(colour_of, mlxbridge.Image(FIRST))(given)


@pytest.mark.parametrize(
    ("fn", "labels", "message"),
    [
        (colour_of, ["a", "b"], "2 labels must return as many"),
        (lambda x: x.mean((1, 2)), LABELS, "end it with mx.softmax"),
        (colour_of, "abc", "a list of strings"),
        (colour_of, [1, 1, 2], "distinct"),
    ],
)
def test_what_is_not_a_classifier_is_refused(fn, labels, message):
    with pytest.raises(ValueError, match=message):
        mlxbridge.convert(mlxbridge.Classifier(fn, labels), mlxbridge.Image(FIRST))


def test_a_repeated_label_keeps_its_probability():
    assert mlxbridge.Classifier(abs, ["a", "a", "a (2)", "a"]).labels == ("a", "a (3)", "a (2)", "a (4)")


def test_another_tools_classifier_with_its_colours_reversed(tmp_path, runner, capsys):
    model = their_classifier(LABELS[::-1], layout="BGR")
    model.author = "Ada"
    model.save(str(tmp_path / "m.mlpackage"))
    program = mlxbridge.load(tmp_path / "m.mlpackage")
    probabilities = program(SECOND)[1]
    np.testing.assert_allclose(
        [probabilities[label] for label in LABELS], expected_colour(PIXELS[1]), atol=1e-5
    )
    assert program.metadata["author"] == "Ada"
    assert Simulator(tmp_path / "m.mlpackage").predict({"image": SECOND})["classLabel"] == program(SECOND)[0]
    assert main(["inspect", str(tmp_path / "m.mlpackage")]) == 0
    assert "Risk" not in capsys.readouterr().out


def test_another_tools_image_output(tmp_path, runner):
    theirs(lambda image: mb.sub(x=255.0, y=image)).save(str(tmp_path / "m.mlpackage"))
    edit(
        tmp_path / "m.mlpackage",
        lambda model, _: model.description.output[0].type.CopyFrom(model.description.input[0].type),
    )
    np.testing.assert_array_equal(mlxbridge.load(tmp_path / "m.mlpackage")(SECOND), 255 - PIXELS[1:])


def test_metadata_fills_core_mls_own_fields(tmp_path):
    metadata = {"author": "A", "licence": "MIT", "Description": "Doubles.", "version": "1.2", "other": "x"}
    found = spec_of(
        mlxbridge.convert(lambda x: 2 * x, mx.ones(2), metadata=metadata), tmp_path
    ).description.metadata
    assert (found.author, found.license, found.shortDescription, found.versionString) == (
        "A",
        "MIT",
        "Doubles.",
        "1.2",
    )
    assert mlxbridge.load(tmp_path / "m.mlpackage").metadata == metadata

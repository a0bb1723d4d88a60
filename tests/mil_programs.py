"""Packages built by coremltools itself, as another tool would make them."""

from mlxbridge.coreml.tools import import_coremltools, schema

ct = import_coremltools()
mb, types = ct.converters.mil.Builder, ct.converters.mil.mil.types


def saved(path, build, *specs):
    """Write `build(*inputs)` as it stands, with no pass to tidy it. A spec is a shape, or (shape, type)."""
    specs = [mb.TensorSpec(*spec) if isinstance(spec[0], tuple) else mb.TensorSpec(spec) for spec in specs]
    ct.convert(
        mb.program(input_specs=specs, opset_version=ct.target.iOS18)(build),
        minimum_deployment_target=ct.target.iOS18,
        pass_pipeline=ct.PassPipeline.EMPTY,
        skip_model_load=True,
    ).save(str(path))
    return path


def model_file(package):
    return package / "Data" / "com.apple.CoreML" / "model.mlmodel"


def edit(package, change):
    """Apply `change(model, main block)` to the saved protobuf."""
    model = schema().Model_pb2.Model.FromString(model_file(package).read_bytes())
    change(model, model.mlProgram.functions["main"].block_specializations["CoreML8"])
    model_file(package).write_bytes(model.SerializeToString())
    return package

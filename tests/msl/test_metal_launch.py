"""What Metal would be handed, read from MLX's export, since that works without a Mac."""

import mlx.core as mx
from msl_snippets import run

from mlxbridge.msl import dropin
from mlxbridge.ops import butterfly


def exported_launch(function):
    """The source, grid and threadgroup of the one kernel that `function` launches."""
    events = []
    mx.export_function(events.append, function, mx.ones((9, 4096)))
    (arguments,) = [event["arguments"] for event in events if event.get("name") == "CustomKernel"]
    return arguments[1], tuple(arguments[3:6]), tuple(arguments[6:9])


def test_our_kernels_count_their_grid_in_threads():
    tables = mx.ones((4, 1024))
    source, grid, group = exported_launch(lambda z: butterfly._launch("metal", z, *tables, stage=3))
    # Four groups of 256 cover the butterflies, and each takes four of the nine rows.
    assert (grid, group) == ((4 * 3 * 256, 1, 1), (256, 1, 1))
    assert "const device float* z" in source and "<3, 1, 4, 256, 32>" in source


def test_a_users_kernel_reaches_metal_unchanged(monkeypatch):
    monkeypatch.setattr(dropin, "choose_target", lambda: "metal")
    body = "out[i] = x[i] * 0.5;"
    source, grid, group = exported_launch(lambda x: run(body, 50, grid=(50, 2, 1), group=(7, 2, 1), x=x))
    assert body in source and (grid, group) == ((50, 2, 1), (7, 2, 1))


def test_metal_is_spared_printf(monkeypatch):
    monkeypatch.setattr(dropin, "choose_target", lambda: "metal")
    source, *_ = exported_launch(lambda x: run('printf("%f", x[i]);', x=x))
    assert source.startswith("#define printf(...) ((void)0)\n")

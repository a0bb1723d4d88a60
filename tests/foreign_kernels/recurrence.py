"""mlx-recurrence."""

import mlx.core as mx

from foreign_kernels.row import Row, normal, unit, with_gradients


def recurrence_rows():
    u, (k, v) = normal(1, 32, 2, 32), normal(2, 1, 32, 2, 32) / 4
    angle, x = normal(1, 32, 32), normal(1, 32, 64)

    def row(module, fast, plain, *inputs):
        return Row(
            f"mlx_recurrence.{module}",
            lambda m: with_gradients(getattr(m, fast), *inputs),
            lambda m: with_gradients(getattr(m, plain), *inputs),
            1e-4,
        )

    rotation = (unit(1, 32, 32), mx.cos(angle), mx.sin(angle), x)
    ssd = (u, unit(1, 32, 2) / 4, *normal(2, 1, 32, 2, 8), -unit(2, 8))
    mamba = (x, unit(1, 32, 64) / 4, *normal(2, 1, 32, 8), -unit(64, 8))
    gla = (u, k, v, 0.8 + unit(1, 32, 2) / 5)
    return [
        row("ssd", "ssd_scan", "ssd_scan_reference", *ssd),
        row("gla", "gla_scan", "gla_scan_reference", *gla),
        row("rglru", "rglru_scan", "rglru_scan_reference", unit(1, 32, 64), x),
        row("rotlru", "rotlru_scan", "rotlru_scan_reference", *rotation),
        row("legacy.ssm_scan", "selective_scan_metal", "selective_scan_chunked", *mamba),
        row("legacy.gla_scan", "gla_scan_metal", "gla_scan_chunked", *gla),
    ]


ROWS = recurrence_rows()

"""Packages that coremltools made from PyTorch models, with all its passes, against PyTorch."""

import numpy as np
import pytest
from mil_programs import ct

from mlxbridge.coreml.simulator import Simulator

torch = pytest.importorskip("torch")
nn = torch.nn


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.rnn = nn.LSTM(8, 6, bidirectional=True), nn.RNN(12, 5)

    def forward(self, x):
        return self.rnn(self.lstm(x)[0])[0]


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.qkv, self.norm = nn.Embedding(50, 16), nn.Linear(16, 48), nn.LayerNorm(16)

    def forward(self, ids):
        x = self.embed(ids)
        q, k, v = self.qkv(self.norm(x)).reshape(2, 7, 3, 2, 8).permute(2, 0, 3, 1, 4).unbind()
        y = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return nn.functional.gelu(x + y.transpose(1, 2).reshape(2, 7, 16))


def vision():
    return nn.Sequential(
        *(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(3, 2, 1, ceil_mode=True)),
        *(
            nn.Conv2d(8, 8, 3, padding=2, dilation=2, groups=8),
            nn.Hardswish(),
            nn.LocalResponseNorm(3, 0.5),
            nn.GroupNorm(2, 8),
        ),
        *(nn.AvgPool2d(2, 1, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5), nn.Softmax(-1)),
    )


def decoder():
    return nn.Sequential(
        *(nn.ConvTranspose2d(4, 8, 3, 2, 1, output_padding=1), nn.PReLU(8), nn.PixelShuffle(2)),
        *(nn.Upsample(scale_factor=2, mode="bilinear"), nn.ReflectionPad2d(2), nn.InstanceNorm2d(2)),
        *(nn.Upsample(scale_factor=3), nn.Tanh()),
    )


MODELS = {
    "vision": (vision, lambda: torch.randn(2, 3, 21, 18)),
    "decoder": (decoder, lambda: torch.randn(1, 4, 5, 6)),
    "volume": (lambda: nn.Sequential(nn.Conv3d(2, 4, 3, 1, 1), nn.ELU()), lambda: torch.randn(1, 2, 4, 5, 6)),
    "recurrent": (Recurrent, lambda: torch.randn(9, 2, 8)),
    "attention": (Attention, lambda: torch.randint(50, (2, 7), dtype=torch.int32)),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("precision", "limit"), [("FLOAT32", 1e-5), ("FLOAT16", 1e-2)])
@pytest.mark.parametrize("name", MODELS)
def test_agrees_with_pytorch_on_fresh_input(tmp_path, name, precision, limit):
    torch.manual_seed(0)
    model, draw = MODELS[name][0]().eval(), MODELS[name][1]
    x = draw()
    ct.convert(
        torch.jit.trace(model, draw()),
        inputs=[ct.TensorType("x", x.shape, x.numpy().dtype.type)],
        compute_precision=ct.precision[precision],
        minimum_deployment_target=ct.target.iOS18,
        skip_model_load=True,
    ).save(str(tmp_path / "m.mlpackage"))
    (result,) = Simulator(tmp_path / "m.mlpackage").predict({"x": x.numpy()}).values()
    expected = model(x).detach().numpy()
    np.testing.assert_allclose(result, expected, rtol=0, atol=limit * np.abs(expected).max())

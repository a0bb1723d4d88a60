"""Pretrained models as plain MLX functions, which read the weights of Hugging Face's PyTorch modules."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import torch


def array(tensor):
    return mx.array(np.ascontiguousarray(tensor.detach().numpy()))


class Layers:
    """Applies PyTorch's layers to MLX arrays, converting each weight once."""

    def __init__(self):
        self._weights = {}

    def weight(self, module, name="weight", channels_last=False):
        if (module, name) not in self._weights:
            tensor = getattr(module, name)
            tensor = tensor.movedim(1, -1) if channels_last else tensor
            self._weights[module, name] = None if tensor is None else array(tensor)
        return self._weights[module, name]

    def __call__(self, module, x):
        if isinstance(module, torch.nn.Embedding):
            return self.weight(module)[x]
        if isinstance(module, torch.nn.LayerNorm):
            return mx.fast.layer_norm(x, self.weight(module), self.weight(module, "bias"), module.eps)
        if isinstance(module, torch.nn.BatchNorm2d):
            mean, variance = self.weight(module, "running_mean"), self.weight(module, "running_var")
            y = (x - mean) * mx.rsqrt(variance + module.eps) * self.weight(module)
        elif isinstance(module, torch.nn.GroupNorm):  # a group for each channel
            y = (x - x.mean(1, keepdims=True)) * mx.rsqrt(x.var(1, keepdims=True) + module.eps)
            y = y * self.weight(module)
        elif isinstance(module, torch.nn.Linear):
            y = x @ self.weight(module).T
        else:
            kernel = self.weight(module, channels_last=True)
            y = mx.conv_general(x, kernel, module.stride, module.padding, groups=module.groups)
        bias = self.weight(module, "bias")
        return y if bias is None else y + bias

    def attention(self, projections, heads, x, scale=None, mask=None):
        q, k, v = (mx.unflatten(self(p, x), -1, (heads, -1)).swapaxes(1, 2) for p in projections)
        y = mx.fast.scaled_dot_product_attention(q, k, v, scale=scale or q.shape[-1] ** -0.5, mask=mask)
        return y.swapaxes(1, 2).flatten(2)

    def own_attention(self, block, heads, x):
        projections = block.q_proj, block.k_proj, block.v_proj
        output = block.out_proj if hasattr(block, "out_proj") else block.o_proj
        return self(output, self.attention(projections, heads, x))


def bert(model):
    run = Layers()

    def encode(input_ids, attention_mask):
        tables = model.embeddings
        x = run(tables.word_embeddings, input_ids) + run.weight(tables.token_type_embeddings)[0]
        x = run(tables.LayerNorm, x + run.weight(tables.position_embeddings)[: input_ids.shape[1]])
        mask = (1 - attention_mask[:, None, None]) * -10000.0
        for layer in model.encoder.layer:
            own, after = layer.attention.self, layer.attention.output
            y = run.attention((own.query, own.key, own.value), model.config.num_attention_heads, x, mask=mask)
            x = run(after.LayerNorm, x + run(after.dense, y))
            y = run(layer.output.dense, nn.gelu(run(layer.intermediate.dense, x)))
            x = run(layer.output.LayerNorm, x + y)
        return x

    return encode


def t5_encoder(model, length):
    run, blocks = Layers(), model.encoder.block
    bias = array(blocks[0].layer[0].SelfAttention.compute_bias(length, length))

    def norm(module, x):
        return mx.fast.rms_norm(x, run.weight(module), module.variance_epsilon)

    def encode(input_ids):
        x = run(model.shared, input_ids)
        for attend, feed in (block.layer for block in blocks):
            own, dense = attend.SelfAttention, feed.DenseReluDense
            y = run.attention((own.q, own.k, own.v), own.n_heads, norm(attend.layer_norm, x), 1.0, bias)
            x = x + run(own.o, y)
            y = norm(feed.layer_norm, x)
            x = x + run(dense.wo, nn.gelu_approx(run(dense.wi_0, y)) * run(dense.wi_1, y))
        return norm(model.encoder.final_layer_norm, x)

    return encode


def vit(model):
    run, tables = Layers(), model.vit.embeddings

    def classify(image):
        x = run(tables.patch_embeddings.projection, 2 * image - 1).flatten(1, 2)
        x = mx.concatenate([run.weight(tables, "cls_token"), x], 1) + run.weight(
            tables, "position_embeddings"
        )
        for layer in model.vit.layers:
            x = x + run.own_attention(layer.attention, 12, run(layer.layernorm_before, x))
            x = x + run(layer.mlp.fc2, nn.gelu(run(layer.mlp.fc1, run(layer.layernorm_after, x))))
        return run(model.classifier, run(model.vit.layernorm, x)[:, 0])

    return classify


def resnet(model, mean, spread):
    run = Layers()

    def unit(module, x):
        return run(module.normalization, run(module.convolution, x))

    def classify(image):
        x = nn.relu(unit(model.resnet.embedder.embedder, (image - mx.array(mean)) / mx.array(spread)))
        x = nn.MaxPool2d(3, 2, 1)(x)
        for block in (block for stage in model.resnet.encoder.stages for block in stage.layers):
            first, second, third = block.layer
            y = unit(third, nn.relu(unit(second, nn.relu(unit(first, x)))))
            x = nn.relu(y + (x if isinstance(block.shortcut, torch.nn.Identity) else unit(block.shortcut, x)))
        return run(model.classifier[1], x.mean((1, 2)))

    return classify


def wav2vec2(model):
    run, body = Layers(), model.wav2vec2

    def transcribe(audio):
        x = ((audio - audio.mean()) * mx.rsqrt(audio.var() + 1e-7))[..., None]
        for layer in body.feature_extractor.conv_layers:
            x = run(layer.conv, x)
            x = nn.gelu(run(layer.layer_norm, x) if hasattr(layer, "layer_norm") else x)
        x = run(body.feature_projection.projection, run(body.feature_projection.layer_norm, x))
        x = run(body.encoder.layer_norm, x + nn.gelu(run(body.encoder.pos_conv_embed.conv, x)[:, :-1]))
        for layer in body.encoder.layers:
            x = run(layer.layer_norm, x + run.own_attention(layer.attention, 12, x))
            feed = layer.feed_forward
            x = x + run(feed.output_dense, nn.gelu(run(feed.intermediate_dense, x)))
            x = run(layer.final_layer_norm, x)
        return run(model.lm_head, x)

    return transcribe


def whisper_encoder(encoder, front_end):
    run = Layers()

    def encode(audio):
        x = nn.gelu(run(encoder.conv2, nn.gelu(run(encoder.conv1, front_end(audio)))))
        x = x + run.weight(encoder.embed_positions)
        for layer in encoder.layers:
            x = x + run.own_attention(layer.self_attn, 6, run(layer.self_attn_layer_norm, x))
            x = x + run(layer.fc2, nn.gelu(run(layer.fc1, run(layer.final_layer_norm, x))))
        return run(encoder.layer_norm, x)

    return encode

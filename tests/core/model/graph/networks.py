"""Small torch modules of the kinds that people export. All map [batch, 12] to [batch, 4]."""

from dataclasses import replace

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from covey.core.model.onnx_file import from_onnx, to_onnx
from covey.core.model.trainable import network_of
from covey.core.policy.signature import GraphInput, RecurrentState, Signature
from covey.core.runtime import PolicyRuntime
from tests.graphs import exported, plain_contract, with_signature

INPUTS, OUTPUTS = 12, 4


class Layers(nn.Module):
    """A module from a function `run(self, x)` and its parts. Plain tensors become buffers."""

    def __init__(self, run, **parts):
        super().__init__()
        self.run = run
        for name, part in parts.items():
            if type(part) is torch.Tensor:
                self.register_buffer(name, part)
            else:
                setattr(self, name, part)

    def forward(self, *inputs):
        return self.run(self, *inputs)


class RmsNorm(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))

    def forward(self, x):
        return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))


def zero_biases(module):
    for name, parameter in module.named_parameters():
        if name.endswith("bias"):
            nn.init.zeros_(parameter)
    return module


def normalised():
    return Layers(
        lambda m, x: m.actor(((x - m.mean) / m.std).clamp(-5, 5)) * m.scale + m.pose,
        actor=nn.Sequential(nn.Linear(12, 8), nn.ELU(), nn.Linear(8, 4)),
        mean=torch.randn(12),
        std=torch.rand(12) + 0.5,
        scale=torch.rand(4),
        pose=torch.randn(4),
    )


def layer_norms():
    """Its ones and zeros are all alike, so exporters merge them, with the normaliser's too."""
    layers = [nn.Linear(12, 12), nn.LayerNorm(12), nn.GELU(), nn.Linear(12, 12), nn.LayerNorm(12)]
    layers += [nn.SiLU(), nn.Linear(12, 12, bias=False), RmsNorm(12), nn.Linear(12, 4)]
    return Layers(
        lambda m, x: m.actor((x - m.mean) / m.std),
        mean=torch.zeros(12),
        std=torch.ones(12),
        actor=zero_biases(nn.Sequential(*layers)),
    )


def convolutions():
    return nn.Sequential(
        nn.Unflatten(1, (1, 3, 4)),
        nn.Conv2d(1, 4, 3, padding=1, padding_mode="replicate"),
        nn.GroupNorm(2, 4),
        nn.PReLU(4),
        nn.Conv2d(4, 4, 2, padding="same", groups=2),
        nn.MaxPool2d(2, ceil_mode=True),
        nn.Flatten(2),
        nn.Conv1d(4, 6, 2, dilation=2, padding=1),
        nn.InstanceNorm1d(6, affine=True),
        nn.Tanh(),
        nn.AvgPool1d(2),
        nn.BatchNorm1d(6),
        nn.Flatten(),
        nn.Linear(12, 4),
    )


def transformer():
    def run(m, x):
        tokens = m.embed(x.reshape(-1, 4, 3)) + m.positions
        tokens = torch.cat([m.first.expand(x.shape[0], -1, -1), tokens], 1) + m.waves
        return m.head(m.encoder(tokens, mask=m.mask, is_causal=False)[:, 0])

    angles = torch.arange(5.0)[:, None] * torch.tensor([1, 0.1, 0.01, 0.001])
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    return Layers(
        run,
        embed=nn.Linear(3, 8),
        positions=nn.Parameter(torch.randn(4, 8)),
        first=nn.Parameter(torch.randn(1, 1, 8)),
        waves=torch.cat([angles.sin(), angles.cos()], 1),
        mask=torch.full((5, 5), -torch.inf).tril(-1),
        encoder=trained_a_little(encoder),
        head=nn.Linear(8, 4),
    )


def einsum_attention():
    def run(m, x):
        q, k, v = m.qkv(x.reshape(-1, 3, 4)).chunk(3, -1)
        shares = (torch.einsum("bid,bjd->bij", q, k) * 0.5).softmax(-1)
        heads = (part[:, None] for part in (q, k, shares @ v))
        mixed = functional.scaled_dot_product_attention(*heads, is_causal=True)[:, 0]
        return torch.einsum("bid,od->bo", mixed, m.head)

    return Layers(run, qkv=nn.Linear(4, 18), head=nn.Parameter(torch.randn(4, 6)))


def embedding():
    return Layers(
        lambda m, x: m.head(torch.cat([x, m.modes((x[:, 0] > 0).long())], 1)),
        modes=nn.Embedding(2, 3),
        head=nn.Linear(15, 4),
    )


def history():
    """Recurrent layers over the frames of one observation, with no state between steps."""
    return Layers(
        lambda m, x: m.head(m.gru(m.lstm(x.reshape(-1, 4, 3))[0])[1][-1]),
        lstm=nn.LSTM(3, 5, 2, batch_first=True, bidirectional=True),
        gru=nn.GRU(10, 6, batch_first=True),
        head=nn.Linear(6, 4),
    )


def tied():
    return Layers(
        lambda m, x: m.head(m.twice(m.twice(x).tanh())),
        twice=nn.Linear(12, 12),
        head=nn.Linear(12, 4),
    )


def weight_norm():
    hidden = nn.utils.parametrizations.weight_norm(nn.Linear(12, 8))
    return nn.Sequential(hidden, nn.Mish(), nn.Linear(8, 4))


def trained_a_little(module):
    with torch.no_grad():
        for parameter in module.parameters():
            parameter += torch.randn_like(parameter) / 20
    return module


def _stacked_lstm():
    def run(m, x, h, c):
        y, (h, c) = m.rnn(m.front(x).tanh()[None], (h, c))
        return m.head(y[0]), h, c

    parts = {"front": nn.Linear(12, 7), "rnn": nn.LSTM(7, 6, 2), "head": nn.Linear(6, 4)}
    return Layers(run, **parts), [(2, 1, 6)] * 2


def _gru_over_frames():
    def run(m, x, h):
        h = m.rnn(x.reshape(1, 3, 4), h[None])[1][0]
        return m.head(h), h

    return Layers(run, rnn=nn.GRU(4, 6, batch_first=True), head=nn.Linear(6, 4)), [(1, 6)]


def _one_lstm(run):
    return Layers(run, rnn=nn.LSTM(12, 6), head=nn.Linear(6, 4)), [(1, 1, 6)] * 2


def _swapped(m, x, h, c):
    y, (h, c) = m.rnn(x[None], (h, c))
    return m.head(y[0]), c, h


def _reads_cell(m, x, h, c):
    _, (h, c) = m.rnn(x[None], (h, c))
    return m.head(c[0]), h, c


def _reads_old_state(m, x, h, c):
    y, state = m.rnn(x[None], (h, c))
    return m.head(y[0] + h[0]), *state


def _cell():
    def run(m, x, h):
        h = m.cell(x, h)
        return m.head(h), h

    return Layers(run, cell=nn.GRUCell(12, 6), head=nn.Linear(6, 4)), [(1, 6)]


def _last_action():
    def run(m, x, previous):
        action = m.head(torch.cat([x, previous], 1)).tanh()
        return action, action * 1.5

    return Layers(run, head=nn.Linear(16, 4)), [(1, 4)]


MEMORYLESS = [
    *(normalised, layer_norms, convolutions, transformer, einsum_attention),
    *(embedding, history, tied, weight_norm),
]
FUSED = {"stacked_lstm": _stacked_lstm, "gru_over_frames": _gru_over_frames}
STEPWISE = {
    "swapped": lambda: _one_lstm(_swapped),
    "reads_cell": lambda: _one_lstm(_reads_cell),
    "reads_old_state": lambda: _one_lstm(_reads_old_state),
    "cell": _cell,
    "last_action": _last_action,
}


def policy_of(module, state=(), contract=None, export=exported, **options):
    """The module's export, with a batch fixed at one, as a policy. `state` has shapes."""
    parts = [
        RecurrentState(input=f"in_{index}", output=f"out_{index}", shape=shape)
        for index, shape in enumerate(state)
    ]
    inputs = {"obs": torch.ones(1, INPUTS)} | {
        part.input: torch.zeros(part.shape) for part in parts
    }
    file = export(module, inputs, ["actions", *(part.output for part in parts)], **options)
    reads = [GraphInput(name="obs", shape=(1, INPUTS))]
    signature = Signature(inputs=reads, state=parts, action="actions")
    return with_signature(file, contract or plain_contract(INPUTS, OUTPUTS), signature)


def unrolled(module, inputs, shapes):
    """The original module's outputs [steps, outputs] through one episode."""
    state, outputs = [torch.zeros(shape) for shape in shapes], []
    for row in inputs:
        output, *state = module(row[None], *state)
        outputs.append(output[0])
    return torch.stack(outputs)


def flat_gradient(loss, module):
    parts = torch.autograd.grad(loss, list(module.parameters()))
    return torch.cat([part.flatten() for part in parts]).numpy()


def assert_trains_like(original, data, state=()):
    """One step of descent in the graph, written back, must give what that step gives in torch."""
    inputs, targets = torch.randn(6, 12), torch.randn(6, 4)
    policy = from_onnx(data)
    assert policy.architecture.parameters == sum(p.numel() for p in original.parameters())
    assert to_onnx(policy) == data
    module = network_of(policy.architecture, policy.weights)
    outputs = module.sequence(inputs[:, None], module.initial_state(1))[0][:, 0]
    step = 0.1 * flat_gradient((outputs - targets).square().mean(), module)
    written = to_onnx(replace(policy, weights=policy.weights - step))

    def run():
        return unrolled(original, inputs, state) if state else original(inputs)

    torch.testing.assert_close(outputs, run(), atol=2e-5, rtol=1e-4)
    (run() - targets).square().mean().backward()
    with torch.no_grad():
        for parameter in original.parameters():
            parameter -= 0.1 * parameter.grad
    actions = PolicyRuntime(written).play({"observation": inputs.numpy()})
    np.testing.assert_allclose(actions, run().detach(), atol=1e-4, rtol=1e-4)
    assert np.abs(actions - outputs.detach().numpy()).max() > 1e-2
    np.testing.assert_array_equal(from_onnx(written).weights, policy.weights - step)

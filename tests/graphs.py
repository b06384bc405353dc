"""Small policies as other tools export them, for any test that needs a user's own graph."""

import io
import warnings

import onnx
import torch
from torch import nn

from covey.core.model.onnx_file import with_header
from covey.core.policy.contract import PolicyContract
from covey.core.policy.signature import GraphInput, RecurrentState, Signature
from covey.core.runtime import PolicyHeader


def plain_contract(inputs, outputs, **fields):
    terms = [{"name": "joints", "size": inputs}]
    actuators = [{"name": f"joint_{index}"} for index in range(outputs)]
    usual = {"hardware": "rig", "control_hz": 50, "observation": terms, "actuators": actuators}
    return PolicyContract.model_validate(usual | fields)


def exported(module, inputs, outputs, **options):
    """The ONNX file of a torch module. `inputs` has a sample for each name."""
    sink = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module.eval(),
            tuple(inputs.values()),
            sink,
            input_names=list(inputs),
            output_names=list(outputs),
            dynamo=False,
            **{"opset_version": 17} | options,
        )
    return sink.getvalue()


def with_signature(file, contract, signature):
    header = PolicyHeader(format=2, contract=contract, signature=signature)
    return with_header(onnx.load_model_from_string(file), header)


class Recurrent(nn.Module):
    def __init__(self, inputs, outputs, hidden=8, seed=0):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            self.rnn = nn.LSTM(inputs, hidden)
            self.actor = nn.Sequential(
                nn.Linear(hidden, hidden), nn.ELU(), nn.Linear(hidden, outputs)
            )

    def forward(self, obs, h_in, c_in):
        seen, (h_out, c_out) = self.rnn(obs.unsqueeze(0), (h_in, c_in))
        return self.actor(seen.squeeze(0)), h_out, c_out


def lstm_export(module):
    """A `Recurrent` with the names that Isaac Lab gives, and no contract."""
    h_in, c_in = torch.zeros(2, 1, 1, module.rnn.hidden_size)
    inputs = {"obs": torch.zeros(1, module.rnn.input_size), "h_in": h_in, "c_in": c_in}
    return exported(module, inputs, ["actions", "h_out", "c_out"])


def lstm_policy(contract, module=None):
    """A recurrent policy for this contract, ready to run."""
    module = module or Recurrent(contract.observation_size, len(contract.actuators))
    shape = 1, 1, module.rnn.hidden_size
    signature = Signature(
        inputs=[GraphInput(name="obs", shape=(1, contract.observation_size))],
        state=[RecurrentState(input=f"{x}_in", output=f"{x}_out", shape=shape) for x in "hc"],
        action="actions",
    )
    return with_signature(lstm_export(module), contract, signature)

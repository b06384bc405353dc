"""The stock Flower app of the `round` benchmark. It imports nothing of Covey."""

import time
from pathlib import Path

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from torch import nn

server = ServerApp()
client = ClientApp()


def _network() -> nn.Module:
    return nn.Sequential(
        nn.Linear(48, 512), nn.ELU(), nn.Linear(512, 336), nn.ELU(), nn.Linear(336, 12)
    )


@server.main()
def main(grid: Grid, context: Context) -> None:
    given, robots = context.run_config, int(context.run_config["robots"])

    def note(*_: object) -> None:
        with Path(str(given["times"])).open("a") as file:
            print(time.time(), file=file)

    strategy = FedAvg(fraction_evaluate=0, min_train_nodes=robots, min_available_nodes=robots)
    result = strategy.start(
        grid, ArrayRecord(_network().state_dict()), int(given["rounds"]), evaluate_fn=note
    )
    answered = len(result.train_metrics_clientapp)
    Path(f"{given['times']}.done").write_text(str(answered))


@client.train()
def train(message: Message, context: Context) -> Message:
    torch.set_num_threads(1)
    network, rows = _network(), torch.randn(64, 60)
    network.load_state_dict(message.content.array_records["arrays"].to_torch_state_dict())
    ((network(rows[:, :48]) - rows[:, 48:]).square().sum(dim=1).mean() / 2).backward()
    with torch.no_grad():
        for parameter in network.parameters():
            parameter.sub_(0.01 * parameter.grad)  # type: ignore[operator]
    metrics = MetricRecord({"num-examples": 1, "steps": 1})
    content = RecordDict({"arrays": ArrayRecord(network.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)

"""Flower's strategies in Covey's training loop, against the same classes in plain Flower."""

import re
import sys
from collections import defaultdict, deque
from importlib.metadata import EntryPoint, EntryPoints
from types import ModuleType

import numpy as np
import pytest
import torch
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import strategy as flower

from covey.client.settings.floor import Floor
from covey.core.episode import ACTION, OBSERVATION
from covey.core.errors import InputError, RefusedError
from covey.core.model import factory
from covey.core.model.onnx_file import from_onnx
from covey.core.protocol.flower.grid import PollingGrid
from covey.core.system import plugins
from covey.core.system.plugins import Choice
from covey.core.system.threads import one_thread
from covey.lab import in_process
from covey.server.runs import execution
from covey.server.training import checkpoint
from covey.server.training.optimiser import InitialModel
from covey.server.training.run_file import RunFile
from covey.simulation.loading import load_robot
from covey.strategies.base import PublicData, Round
from covey.strategies.loading import load_strategy
from tests.server.runs.test_runs import busy, crash_once
from tests.support import LINEAR, TRUTH, miss, toy_problem, toy_run, train

LOCAL = {"local_steps": 3, "local_learning_rate": 0.2}
EXACT = {"privacy": False, "clipping": {"norm": 100}}
HIDDEN = LINEAR.model_copy(update={"hidden": (4,), "activation": "tanh"})


@pytest.fixture
def install(monkeypatch):
    """Adds an entry point named `mine`, to a class of this file or to `module:name`."""

    def install(target, group="strategies", name="mine"):
        value = target if isinstance(target, str) else f"{__name__}:{target.__name__}"
        added.append(EntryPoint(name, value, f"covey.{group}"))
        plugins.load.cache_clear()

    def entry_points(**wanted):
        return EntryPoints([*real(**wanted), *EntryPoints(added).select(**wanted)])

    added, real = [], plugins.entry_points
    monkeypatch.setattr(plugins, "entry_points", entry_points)
    yield install
    plugins.load.cache_clear()


class PlainGrid(PollingGrid):
    """Flower clients that train a torch network. Covey supplies only their data."""

    def __init__(self, shards):
        super().__init__()
        self.shards = shards

    def get_node_ids(self):
        return range(10, 10 + len(self.shards))

    def send_and_receive(self, messages, *, timeout=None):
        return [Message(self.fit(message), reply_to=message) for message in messages]

    push_messages = pull_messages = None

    @one_thread()
    def fit(self, message):
        shard = self.shards[message.metadata.dst_node_id - 10]
        seen, wanted = (
            torch.tensor(np.vstack([episode.channels[name] for episode in shard]))
            for name in (OBSERVATION, ACTION)
        )
        network = plain_network()
        network.load_state_dict(message.content["arrays"].to_torch_state_dict())
        first = [tensor.detach().clone() for tensor in network.parameters()]
        optimiser = torch.optim.SGD(network.parameters(), LOCAL["local_learning_rate"])
        mu = message.content["config"].get("proximal-mu", 0.0)
        for _ in range(LOCAL["local_steps"]):
            optimiser.zero_grad()
            pairs = zip(network.parameters(), first, strict=True)
            drift = sum((now - then).square().sum() for now, then in pairs)
            ((network(seen) - wanted).square().sum(dim=1).mean() / 2 + mu / 2 * drift).backward()
            optimiser.step()
        metrics = MetricRecord({"num-examples": len(seen)})
        return RecordDict({"arrays": ArrayRecord(network.state_dict()), "metrics": metrics})


def plain_network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Tanh(), torch.nn.Linear(4, 2))


def flat(record):
    return np.concatenate([array.ravel() for array in record.to_numpy_ndarrays()])


def each_layer(record, change):
    return ArrayRecord({name: Array(change(name, array.numpy())) for name, array in record.items()})


class LayerSteps(flower.FedAvg):
    """Needs only the mean: moves each tensor towards it by a distance that shrinks."""

    def __init__(self, distance: float = 0.3, **others):
        super().__init__(**others)
        self.distance = distance

    def configure_train(self, server_round, arrays, config, grid):
        self.sent = arrays
        return super().configure_train(server_round, arrays, config, grid)

    def aggregate_train(self, server_round, replies):
        replies = [reply for reply in replies if not reply.has_error()]
        mean, metrics = super().aggregate_train(server_round, replies)
        self.distance *= 1 - 1 / len(replies)

        def moved(name, target):
            old = self.sent[name].numpy()
            return old + self.distance * (target - old) / np.linalg.norm(target - old)

        return each_layer(mean, moved), metrics


class DropsLongest(flower.FedAvgM):
    def aggregate_train(self, server_round, replies):
        kept = sorted(replies, key=lambda reply: np.linalg.norm(flat(reply.content["arrays"])))
        return super().aggregate_train(server_round, kept[:-1])


class WeighsByHand(flower.FedAvg):
    def aggregate_train(self, server_round, replies):
        contents = [reply.content for reply in replies]
        counts = [content["metrics"]["num-examples"] for content in contents]

        def mean(name, _):
            layers = [content["arrays"][name].numpy() for content in contents]
            return np.average(layers, axis=0, weights=counts)

        return each_layer(contents[0]["arrays"], mean), None


@pytest.mark.parametrize(
    ("name", "kind", "options"),
    [
        ("fedadagrad", flower.FedAdagrad, {"eta": 0.2, "tau": 0.01}),
        ("flower-fedavgm", flower.FedAvgM, {"server_momentum": 0.7, "server_learning_rate": 0.8}),
        ("flower-fedadam", flower.FedAdam, {}),
        ("flower-fedprox", flower.FedProx, {"proximal_mu": 1.5}),
        ("fedmedian", flower.FedMedian, {}),
        ("mine", LayerSteps, {"distance": 0.2}),
        ("mine", DropsLongest, {"server_momentum": 0.5}),
        ("mine", WeighsByHand, {}),
    ],
)
def test_the_weights_are_those_of_plain_flower(install, name, kind, options):
    if name == "mine":
        install(kind)
    run = toy_run(strategy={"name": name, **options, **LOCAL}, **EXACT)
    problem, first = toy_problem(run), ArrayRecord(plain_network().state_dict())
    problem.start = InitialModel(model=HIDDEN, weights=flat(first))
    ours = train(run, problem=problem).weights

    plain = kind(fraction_evaluate=0.0, **options)
    theirs = flat(plain.start(PlainGrid(problem.shards), first, run.rounds).arrays)
    print(f"{kind.__name__}: the largest difference is {np.abs(ours - theirs).max():.1e}")
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-5)
    assert np.abs(theirs - problem.start.weights).max() > 0.1


@pytest.mark.parametrize("name", ["fedadagrad", "mine"])
def test_a_class_that_needs_only_the_mean_runs_under_the_secure_sum(install, name):
    install(LayerSteps)
    common = {"strategy": {"name": name, **LOCAL}, "clipping": {"norm": 0.5}, "rounds": 4}
    secure = train(toy_run(privacy={"epsilon": 1000}, **common))
    exact = train(toy_run(privacy=False, **common))
    assert secure.plan.secure and miss(secure) < 0.7
    np.testing.assert_allclose(secure.weights, exact.weights, atol=0.15)


def test_with_a_preconditioner_the_class_sees_the_real_weights():
    def trained(name):
        problem = toy_problem(run := toy_run(rounds=3, strategy={"name": name}, **EXACT))
        public = np.random.default_rng(0).standard_normal((200, 3)) * [3, 1, 0.3]
        problem.start = InitialModel(
            model=LINEAR, weights=-TRUTH, public=PublicData(observations=public)
        )
        return train(run, problem=problem).weights

    np.testing.assert_allclose(trained("flower-fedavg"), trained("fedavg"), atol=1e-6)
    # Adagrad's first step moves each weight by eta, but only in the coordinates that it sees.
    problem = toy_problem(run := toy_run(rounds=1, strategy={"name": "fedadagrad", "tau": 1e-9}))
    public = PublicData(observations=np.arange(30.0).reshape(10, 3))
    problem.start = InitialModel(model=LINEAR, weights=TRUTH, public=public)
    np.testing.assert_allclose(np.abs(train(run, problem=problem).weights - TRUTH), 0.1, rtol=1e-4)


class SkipsFirst(flower.FedAvg):
    """It reads no reply, and still needs another mean than that of them all."""

    def aggregate_train(self, server_round, replies):
        return super().aggregate_train(server_round, list(replies)[1:])


class LooksQuietly(flower.FedAvg):
    def __init__(self, from_round: int = 1, most_robots: int = 100):
        super().__init__()
        self.from_round, self.most_robots = from_round, most_robots

    def aggregate_train(self, server_round, replies):
        if server_round >= self.from_round and len(replies) <= self.most_robots:
            try:
                return replies[0].content["arrays"], None
            except Exception:
                self.failed = True
        return super().aggregate_train(server_round, replies)


@pytest.mark.parametrize("kind", [DropsLongest, SkipsFirst, LooksQuietly])
@pytest.mark.parametrize("mode", ["distributed", "central"])
def test_a_class_that_needs_single_updates_says_which_mode_it_needs(install, kind, mode):
    install(kind)
    with pytest.raises(InputError, match=r'mine looks at single robots.* use mode = "local"'):
        toy_run(strategy={"name": "mine"}, privacy={"mode": mode})
    assert toy_run(strategy={"name": "mine"}, privacy={"mode": "local"}).privacy.mode == "local"


def test_a_class_that_first_reads_a_reply_late_in_a_run_is_refused_before_it(install):
    install(LooksQuietly)
    late = {"name": "mine", "from_round": 5}
    with pytest.raises(InputError, match=r'mine looks at single robots.* use mode = "local"'):
        toy_run(strategy=late, rounds=5)
    assert toy_run(strategy=late, rounds=4).privacy.mode == "distributed"
    assert train(toy_run(strategy=late, rounds=5, privacy={"mode": "local"})).steps == 5


@pytest.mark.parametrize("mode", ["distributed", "central"])
def test_a_class_that_reads_a_reply_only_in_the_real_run_stops_it(install, mode):
    install(LooksQuietly)
    run = toy_run(strategy={"name": "mine", "most_robots": 6}, privacy={"mode": mode})
    with pytest.raises(RefusedError, match=r'LooksQuietly, round 1: .* use mode = "local"'):
        train(run)


class Chatters(flower.FedAvg):
    def __init__(self, left: list[int]):
        super().__init__()
        self.left = left

    def aggregate_train(self, server_round, replies):
        print("left:", self.left.pop())
        return super().aggregate_train(server_round, replies)


def test_the_trial_leaves_no_trace_and_prints_stay_out_of_standard_output(install, capsys):
    install(Chatters)
    train(toy_run(strategy={"name": "mine", "left": [0, 1]}, rounds=2, privacy=False))
    assert capsys.readouterr() == ("", "left: 1\nleft: 0\n")


class DropsSmall(flower.FedAvg):
    def aggregate_train(self, server_round, replies):
        large = [reply for reply in replies if reply.content["metrics"]["num-examples"] > 50]
        return super().aggregate_train(server_round, large)


class HalvesTheRate(flower.FedAvg):
    def configure_train(self, server_round, arrays, config, grid):
        if server_round % 5 == 0:
            config["lr"] = 0.5 ** (server_round // 5)
        return super().configure_train(server_round, arrays, config, grid)


class ReadsMetric(flower.FedAvg):
    def __init__(self, key: str, of_replies: bool):
        super().__init__()
        self.key, self.of_replies = key, of_replies

    def aggregate_train(self, server_round, replies):
        arrays, metrics = super().aggregate_train(server_round, replies)
        self.value = (replies[0].content["metrics"] if self.of_replies else metrics).get(
            self.key, 1
        )
        return arrays, metrics


class Configures(flower.FedAvg):
    def __init__(self, key="lr"):
        super().__init__()
        self.key = key

    def configure_train(self, server_round, arrays, config, grid):
        if self.key:
            config[self.key] = 0.1 / server_round
        else:
            arrays = each_layer(arrays, lambda _, array: array / 2)
        return super().configure_train(server_round, arrays, config, grid)


class Evaluates(flower.FedAvg):
    def aggregate_evaluate(self, server_round, replies):
        self.best = super().aggregate_evaluate(server_round, replies)


class OwnLoop(flower.FedAvg):
    def start(self, *arguments, **options):
        return super().start(*arguments, **options)


class KeepsAnObject(flower.FedAvg):
    def __init__(self):
        super().__init__()
        self.optimiser = torch.optim.SGD([torch.zeros(1)])


class Wraps(flower.FedAvg):
    def __init__(self):
        super().__init__()
        self.inner = flower.DifferentialPrivacyServerSideFixedClipping(flower.FedAvg(), 1, 1, 10)


STOCK = "flwr.serverapp.strategy:"


@pytest.mark.parametrize(
    ("target", "options", "reason"),
    [
        (STOCK + "QFedAvg", {}, "needs each robot's loss"),
        (STOCK + "FedXgbBagging", {}, "XGBoost"),
        (STOCK + "FedXgbCyclic", {}, "XGBoost"),
        (STOCK + "DifferentialPrivacyServerSideFixedClipping", {}, r"set \[privacy\]"),
        (STOCK + "DifferentialPrivacyClientSideAdaptiveClipping", {}, r"set \[privacy\]"),
        (Wraps, {}, r"set \[privacy\]"),
        (STOCK + "Strategy", {}, "abstract"),
        ("flwr.server.strategy:FedAdagrad", {}, "derive it from a class of flwr.serverapp"),
        (STOCK + "FedAdagrad", {"lr": 1}, "lr: not an option of FedAdagrad, which has .* eta"),
        (STOCK + "FedAdagrad", {"eta": "fast", "tau": -1}, "eta: .* number.*; tau: .* than 0"),
        (STOCK + "FedAdagrad", {"eta_l": 0.5}, "eta_l: .* set local_learning_rate"),
        (STOCK + "FedAdagrad", {"decay": True}, "decay: not an option"),
        (STOCK + "FedAdagrad", {"local_steps": 0}, "local_steps"),
        (STOCK + "FedTrimmedAvg", {"beta": 0.6}, "`beta` must be in the range"),
        (STOCK + "FedProx", {"proximal_mu": 100}, "must not exceed 1"),
        (STOCK + "FedAvg", {"fraction_train": 0.5}, "leave fraction_train at 1"),
        (STOCK + "FedAvg", {"weighted_by_key": "steps"}, "leave out weighted_by_key"),
        (LayerSteps, {"speed": 1}, "unexpected keyword argument 'speed'"),
        (ReadsMetric, {}, "key: Field required"),
        (ReadsMetric, {"key": "loss", "of_replies": False}, "reads the metric 'loss'"),
        (ReadsMetric, {"key": "loss", "of_replies": True}, "reads the metric 'loss'"),
        (DropsSmall, {}, "uses num-examples for more than weighing"),
        (HalvesTheRate, {}, "mine: it sends robots the setting 'lr'"),
        (Configures, {}, "the setting 'lr', which they do not read"),
        (Configures, {"key": "proximal-mu"}, "changes proximal-mu"),
        (Configures, {"key": ""}, "other arrays than the current weights"),
        (Evaluates, {}, "set fraction_evaluate = 0"),
        (OwnLoop, {}, "overrides start"),
        (KeepsAnObject, {}, "optimiser holds a SGD"),
    ],
)
def test_what_cannot_run_as_in_flower_is_refused_with_the_run_file(
    install, target, options, reason
):
    install(target)
    with pytest.raises(InputError, match=reason):
        toy_run(strategy={"name": "mine", **options}, privacy=False)


def test_a_run_that_is_not_flowers_kind_is_refused():
    with pytest.raises(InputError, match=r"set cohorts\.buffer = 1"):
        toy_run(strategy={"name": "fedadagrad"}, cohorts={"size": 6, "buffer": 2})
    for strategy in {"name": "bulyan", "num_malicious_nodes": 1}, {"min_train_nodes": 7}:
        with pytest.raises(RefusedError, match="needs 7 robots in a round, not 6"):
            train(toy_run(strategy={"name": "fedadagrad"} | strategy, **EXACT))


@pytest.mark.parametrize(
    "strategy", [{"name": "bulyan", "num_malicious_nodes": 1}, {"name": "krum", "faulty": 2}]
)
def test_a_strategy_knows_that_a_cohort_is_too_small_before_any_round(strategy):
    configured = load_strategy(Choice(**strategy))
    configured.check_cohort("it", 7)
    with pytest.raises(RefusedError, match="it needs 7 robots in a round, not 6"):
        configured.check_cohort("it", 6)


def test_a_stored_run_file_spells_out_flowers_options():
    stored = RunFile(strategy={"name": "fedadagrad", "eta": 0.02}).spelled_out()
    assert stored.strategy.options.items() >= {"eta": 0.02, "tau": 0.001, "local_steps": 1}.items()
    assert RunFile.model_validate_json(stored.to_json()).spelled_out().strategy == stored.strategy


@pytest.mark.parametrize(
    "strategy", [{"name": "fedadagrad"}, {"name": "flower-fedavgm", "server_momentum": 0.9}]
)
def test_a_resumed_run_ends_at_the_very_same_weights(embedded, monkeypatch, strategy):
    fleet, robots = embedded.fleet, busy(embedded, 2, floor=Floor(modes=("none",)))
    run = toy_run(rounds=4, retries=1, privacy=False, strategy=strategy)
    whole, _ = in_process.train(fleet, robots, execution.submit(fleet, run))
    crash_once(monkeypatch, "summed", 2)
    with pytest.raises(KeyboardInterrupt):
        in_process.train(fleet, robots, crashed := execution.submit(fleet, run))
    resumed, _ = in_process.train(fleet, robots, crashed)
    np.testing.assert_equal(from_onnx(resumed).weights, from_onnx(whole).weights)


class Remembers(flower.FedAvg):
    """Its result depends on state of every kind that a checkpoint keeps."""

    def __init__(self):
        super().__init__()
        self.inner, self.rng = flower.FedAvgM(server_momentum=0.5), np.random.default_rng(1)
        self.seen, self.recent = defaultdict(int), deque(maxlen=2)
        self.total = self.same_total = np.zeros(1)
        self.mixed = {(1, "a"): [np.float32(1), torch.ones(1), {2}]}

    def configure_train(self, *arguments):
        return self.inner.configure_train(*arguments)

    def aggregate_train(self, server_round, replies):
        for reply in replies:
            self.seen[reply.metadata.src_node_id] += 1
        self.recent.append(self.rng.random())
        self.total += 1
        scalar, tensor, numbers = self.mixed[1, "a"]
        self.mixed[1, "a"] = [scalar * 2, tensor + 1, numbers | {server_round}]
        shift = max(self.seen.values()) + sum(self.recent) + self.same_total[0]
        shift += scalar + tensor.item() + sum(numbers)
        arrays, _ = self.inner.aggregate_train(server_round, replies)
        return each_layer(arrays, lambda _, array: array + shift), None


def test_a_subclass_goes_on_from_a_checkpoint_as_if_it_had_not_stopped(install):
    def steps(restarts):
        strategy, state, found = load_strategy(Choice(name="mine")), {}, []
        for number in range(1, 6):
            if restarts:
                strategy = load_strategy(Choice(name="mine"))
                state = checkpoint.unpack(checkpoint.pack(state))
            facts = {"number": number, "planned": 5, "noise": 0, "clip_norm": 1}
            now = Round(weights=TRUTH, model=LINEAR, robots=["a", "b"], **facts)
            found.append(strategy.step(np.stack([TRUTH, TRUTH / number]), state, now))
        return found

    install(Remembers)
    np.testing.assert_equal(steps(restarts=True), steps(restarts=False))


def test_a_users_entry_point_wins_over_a_bundled_name(install):
    install(LayerSteps, name="fedadagrad")
    assert load_strategy(Choice(name="fedadagrad")).kind is LayerSteps


@pytest.mark.parametrize("name", ["Halfway", "Cautious"])
def test_the_manuals_examples_learn_under_the_secure_sum(install, request, monkeypatch, name):
    page, manual = request.config.rootpath / "docs" / "strategies.md", ModuleType("manual")
    for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(block, vars(manual))
    monkeypatch.setitem(sys.modules, "manual", manual)
    install(f"manual:{name}")
    trained = train(toy_run(strategy={"name": "mine"}, privacy={"epsilon": 1000}))
    assert trained.plan.secure and miss(trained) < 0.7


LOADERS = {
    "strategies": load_strategy,
    "tasks": lambda choice: plugins.configure("tasks", choice),
    "detectors": lambda choice: plugins.configure("detectors", choice),
    "policies": factory.from_factory,
    "robots": lambda choice: load_robot(choice.name),
}


@pytest.mark.parametrize("group", LOADERS)
@pytest.mark.parametrize(
    "target",
    [
        "no_such_module:Thing",
        "math:no_such_name",
        "math",
        "math:pi",
        "math:sqrt",
        "builtins:dict",
        "covey.core.values:Value",
        "covey.core.task:Task",
        "covey.strategies.base:Strategy",
    ],
)
def test_anything_else_at_an_entry_point_is_a_clear_error(install, group, target):
    install(target, group)
    with pytest.raises(InputError, match=r"^mine"):
        LOADERS[group](Choice(name="mine"))

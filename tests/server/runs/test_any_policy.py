"""Users' graphs and installed modules, trained and evaluated on a fleet."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from covey.client.settings.floor import Floor
from covey.client.training.offered import OfferedPolicies
from covey.core.episode import ACTION, OBSERVATION, Episode
from covey.core.errors import InputError, RefusedError
from covey.core.model.graph.module import GraphModule
from covey.core.model.onnx_file import from_onnx, to_onnx
from covey.core.policy.contract import Camera, DiscreteAction
from covey.core.policy.signature import GraphInput, Signature
from covey.core.policy.spec import Policy
from covey.core.protocol.consent import Purpose
from covey.core.runtime import PolicyRuntime
from covey.core.system import plugins
from covey.core.task import Examples, Task
from covey.core.values import sha256
from covey.lab import in_process
from covey.privacy.dp.messages import OfferedPolicyFile, PolicyOffer
from covey.privacy.jobs.evaluation import EvaluatedPolicy, Evaluation
from covey.server import forecast, runs
from covey.server.console.learning.launch import RunForm
from covey.server.runs import execution, starting
from covey.server.training.optimiser import InitialModel, Optimiser
from covey.server.training.run_file import RunFile
from tests.graphs import Recurrent, exported, lstm_policy, with_signature
from tests.support import CONTRACT, World, episode, toy_problem, toy_run, train

LSTM = lstm_policy(CONTRACT)
RUN = {"rounds": 2, "episodes": 4, "evaluations": 2, "privacy": {"epsilon": 4, "mode": "local"}}


def graph(module, contract=CONTRACT, **fields):
    file = exported(module, {"obs": torch.zeros(1, 3)}, ["actions"])
    signature = Signature(inputs=[GraphInput(name="obs", shape=(1, 3))], action="actions", **fields)
    return with_signature(file, contract, signature)


def fleet_of(policy, path, robots=3):
    world = World(path / "fleet", policy)
    for number, robot in enumerate(world.add_robots(robots)):
        robot.episodes.record(*(episode([number, seed], steps=12) for seed in range(4)))
    return world


def carry_out(world, start=None, **changes):
    run = execution.submit(world.fleet, RunFile.model_validate(RUN | changes), start=start)
    return in_process.train(world.fleet, world.robots, run)[0]


def charged(robot):
    return bool(robot.session.budget.account().episodes)


def test_a_robot_is_sent_only_the_graphs_that_it_lacks_and_each_once(tmp_path, monkeypatch):
    world, sent, take = fleet_of(LSTM, tmp_path), [], OfferedPolicies.take_file

    def noted(policies, message):
        sent.append(sha256(message.data.tobytes()))
        return take(policies, message)

    monkeypatch.setattr(OfferedPolicies, "take_file", noted)
    first = carry_out(world, trainable={"weights": ["actor.*"]})
    assert sent == [sha256(first)] * 3  # for the evaluation
    assert runs.find(world.fleet, 1).findings
    before, after = (from_onnx(file).weights for file in (LSTM, first))
    assert 0 < (before != after).sum() <= 9 * 8 + 9 * 2
    sent.clear()
    carry_out(world, start=1, evaluations=0, trainable={"rank": 1})
    assert sent == [sha256(first)] * 3


def test_a_run_on_a_graph_resumes_and_keeps_no_copy_of_the_file(tmp_path, monkeypatch):
    world, take = fleet_of(LSTM, tmp_path), Optimiser.take
    run = execution.submit(world.fleet, RunFile.model_validate(RUN | {"retries": 1}))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(
            Optimiser, "take", lambda job, *rest: take(job, *rest) if not job.steps else 1 / 0
        )
        in_process.train(world.fleet, world.robots, run)
    assert len(runs.find(world.fleet, 1).model_dump_json()) < len(LSTM)
    candidate, training = in_process.train(world.fleet, world.robots, runs.find(world.fleet, 1))
    assert (training.steps, PolicyRuntime(candidate).has_memory) == (2, True)


def test_a_robot_takes_only_an_offered_file_and_may_refuse_all_but_its_releases(world):
    offer = PolicyOffer(session=bytes(32), files=[sha256(LSTM)])
    policies = OfferedPolicies(world.add_robot(*Purpose).directory)
    assert policies.take_offer(offer).files == offer.files
    with pytest.raises(RefusedError, match="not a policy that was offered"):
        policies.take_file(
            OfferedPolicyFile(session=bytes(32), data=np.frombuffer(LSTM[:-1], np.uint8))
        )
    strict = world.add_robot(*Purpose, floor=Floor(signed_policies_only=True))
    with pytest.raises(RefusedError, match="only signed policies"):
        OfferedPolicies(strict.directory).take_offer(offer)
    release = offer.model_copy(update={"files": (strict.slots.active.policy_sha256,)})
    assert OfferedPolicies(strict.directory).take_offer(release).files == ()


class Sampling(nn.Linear):
    def forward(self, observation):
        return super().forward(observation) + torch.randn_like(observation[:, :2])


@pytest.mark.parametrize("step", [1, -1])
def test_a_robot_runs_no_graph_whose_random_numbers_would_link_its_episodes(world, step):
    model = onnx.load_model_from_string(graph(Sampling(3, 2)))
    nodes = list(model.graph.node)[::step]  # onnxruntime takes them in any order
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
    file, policies = model.SerializeToString(), OfferedPolicies(world.add_robot(*Purpose).directory)
    policies.take_offer(PolicyOffer(session=bytes(32), files=[sha256(file), sha256(LSTM)]))
    with pytest.raises(RefusedError, match="it has RandomNormalLike"):
        policies.take_file(OfferedPolicyFile(session=bytes(32), data=np.frombuffer(file, np.uint8)))
    with pytest.raises(RefusedError, match="was not given"):
        policies.file(sha256(file))
    compared = [EvaluatedPolicy.of("mine", file)]
    with pytest.raises(InputError, match="mine acts at random"):
        Evaluation(policies=compared, contract=CONTRACT, task={"name": "cloning"}).require_fit()


class Stepless(Task):
    def examples(self, episode):
        return Examples(self.observe(episode), episode.channels[ACTION])


class Sorting(nn.Linear):
    def forward(self, observation):
        return torch.det(super().forward(observation).reshape(2, 2, 2))[None]


@pytest.mark.parametrize(
    ("policy", "fields", "message"),
    [
        (LSTM, {"trainable": {"weights": ["critic.*"]}}, "critic"),
        (LSTM, {"task": {"name": "cloning", "chunk": 3}}, "chunk = 3, and the policy needs 1"),
        (LSTM, {"task": {"name": "stepless"}}, "which step each example is from"),
        (graph(nn.Linear(3, 6)), {"task": {"name": "awr"}}, "one continuous action"),
        (graph(nn.Linear(3, 6)), {"task": {"name": "stepless"}}, "gives 6 values"),
        (graph(Sorting(3, 8)), {}, "Det"),
    ],
    ids=range(6),
)
def test_a_run_that_cannot_train_is_refused_at_once(tmp_path, add_plugin, policy, fields, message):
    add_plugin("tasks", "stepless", Stepless)
    fleet, run = World(tmp_path / "fleet", policy).fleet, RunFile.model_validate(RUN | fields)
    for ask in forecast.forecast, execution.submit:
        with pytest.raises(InputError, match=message):
            ask(fleet, run)
    assert runs.listed(fleet) == []


def test_the_task_takes_its_chunk_and_classes_from_the_policy(embedded):
    choices = [DiscreteAction(name=str(side), action=(side, 0)) for side in (-1, 0, 1)]
    choosing = graph(nn.Linear(3, 3), CONTRACT.model_copy(update={"choices": tuple(choices)}))
    chunked, chosen = (
        starting.prepared(embedded.fleet, RunFile(), file)[0].configured_task
        for file in (graph(nn.Linear(3, 6)), choosing)
    )
    assert (chunked.chunk, chosen.classes, chosen.choices[0]) == (3, 3, (-1, 0))


def test_an_evaluation_plays_a_policy_as_it_would_run():
    files = LSTM, graph(nn.Linear(3, 6)), graph(Sorting(3, 8))
    policies = [EvaluatedPolicy.of(str(number), file) for number, file in enumerate(files)]
    recorded = episode(0, takeover=slice(20, 30))
    errors = [
        np.square(PolicyRuntime(file).play(recorded.channels) - recorded.channels[ACTION])[20:30]
        for file in files
    ]
    for task in {"name": "corrections"}, {"name": "corrections", "chunk": 3}:
        job = Evaluation(policies=policies, contract=CONTRACT, task=task)
        np.testing.assert_allclose(job.errors(recorded)[:3], np.mean(errors, axis=(1, 2)), 1e-5)


def test_a_module_trains_on_a_fleet_and_a_robot_without_it_is_not_charged(
    tmp_path, install, monkeypatch
):
    spec, weights = install("tiny", lambda: nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2)))
    world = fleet_of(to_onnx(Policy(CONTRACT, spec, weights)), tmp_path)
    lacking, answer = world.robots[0], world.robots[0].answer

    def without_the_package(content):
        with monkeypatch.context() as patch:
            patch.setattr(plugins, "installed", lambda group: [])
            return answer(content)

    monkeypatch.setattr(lacking, "answer", without_the_package)
    trained = from_onnx(carry_out(world, evaluations=0))
    assert (trained.architecture, (trained.weights != weights).all()) == (spec, True)
    assert list(map(charged, world.robots)) == [False, True, True]
    declined = runs.find(world.fleet, 1).summary()["declined"]
    assert declined == {"declined: the policy's package is not installed": 1}
    with pytest.raises(RefusedError, match="package is not installed"):
        carry_out(world, cohorts={"dropout_share": 0})
    assert runs.find(world.fleet, 2).privacy is None


def test_a_modules_file_has_its_cameras_and_gives_back_weights_that_were_folded(install, embedded):
    def seeing():
        layers = nn.Conv2d(3, 2, 2), nn.BatchNorm2d(2), nn.Flatten()
        return nn.Sequential(nn.Unflatten(1, (3, 2, 2)), *layers)

    contract = CONTRACT.model_copy(update={"cameras": (Camera(name="front", height=2, width=2),)})
    spec, weights = install("seeing", seeing, inputs=["front"])
    file = to_onnx(Policy(contract, spec, weights + 1))
    np.testing.assert_equal(from_onnx(file).weights, weights + 1)
    assert starting.prepared(embedded.fleet, RunFile(), file)[0].configured_task.inputs == (
        "front",
    )
    channels = {OBSERVATION: np.zeros((2, 3)), "front": np.eye(2, 12, dtype=np.float32)}
    first, second = PolicyRuntime(file).play(channels)
    assert (first != second).all()


def needing_memory(seed):
    """The right action is what was seen one step before, which the present says nothing about."""
    seen = np.random.default_rng(seed).standard_normal((32, 3)).astype(np.float32)
    action = np.vstack([np.zeros((1, 2), np.float32), 0.5 * seen[:-1, :2]])
    return Episode(episode(0).header, {OBSERVATION: seen, ACTION: action})


def trained_on(file, make_episode, **changes):
    run, policy = toy_run(**{"task": {"name": "cloning"}} | changes), from_onnx(file)
    problem = toy_problem(run)
    robots = range(run.simulation.robots)
    problem.shards = [[make_episode([robot, n]) for n in range(run.episodes)] for robot in robots]
    problem.start = InitialModel(model=policy.architecture, weights=policy.weights)
    weights = train(run, problem=problem).weights
    return to_onnx(Policy(policy.contract, policy.architecture, weights))


def error_of(file, make_episode):
    tests = [make_episode([99, seed]).channels for seed in range(10)]
    return np.mean([np.square(PolicyRuntime(file).play(test) - test[ACTION]) for test in tests])


@pytest.mark.full_size
def test_a_private_run_learns_what_needs_memory_and_cannot_with_the_state_zeroed(monkeypatch):
    file = lstm_policy(CONTRACT, Recurrent(3, 2, hidden=8))
    strategy = {"name": "fedadam", "learning_rate": 0.2}
    run = {"rounds": 40, "episodes": 16, "strategy": strategy, "clipping": {"norm": 0.1}}
    remembering = error_of(trained_on(file, needing_memory, **run), needing_memory)
    sequence = GraphModule.sequence

    def forgetting(module, inputs, state):
        outputs, _ = sequence(module, inputs.transpose(0, 1), module.initial_state(len(inputs)))
        return outputs.transpose(0, 1), state

    monkeypatch.setattr(GraphModule, "sequence", forgetting)
    forgetful = error_of(trained_on(file, needing_memory, **run), needing_memory)
    print(f"with memory {remembering:.3f}, without {forgetful:.3f}; 0.242 is the best without")
    assert remembering < 0.1 < 0.2 < forgetful


@pytest.mark.parametrize(("input_unit", "output_unit"), [(1e3, 1e-3), (1e-2, 1e3)])
def test_default_settings_improve_a_pretrained_graph_in_any_units(input_unit, output_unit):
    def network(shift):
        torch.manual_seed(0)
        module = nn.Sequential(nn.Linear(3, 32), nn.ELU(), nn.Linear(32, 2)).requires_grad_(False)
        module[0].weight /= input_unit
        module[2].bias += shift
        for parameter in module[2].parameters():
            parameter *= output_unit
        return graph(module)

    teacher = PolicyRuntime(network(0.1))

    def taught(seed):
        seen = input_unit * episode(seed, steps=16).channels[OBSERVATION]
        return Episode(episode(0).header, {OBSERVATION: seen, ACTION: teacher(seen)})

    before, after = network(0), trained_on(network(0), taught, episodes=16)
    print(error_of(after, taught) / error_of(before, taught))
    assert error_of(after, taught) < 0.7 * error_of(before, taught)


def test_the_console_form_and_the_forecast_show_which_weights_train(tmp_path):
    run = RunForm(weights="actor.2.*\n", rank="1").launch().run
    estimate = forecast.forecast(World(tmp_path / "fleet", LSTM).fleet, run)
    assert estimate.trains == "2 weights, in actor.2.*, as adapters of rank 1"

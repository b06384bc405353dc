"""Public datasets: the fleet's own demonstrations, which need no privacy."""

from typing import Annotated

from pydantic import Field

from covey.core.values import Value
from covey.server.access.roles import Scope
from covey.server.api.caller import Caller
from covey.server.api.operation import CliCommand, operation
from covey.server.api.paging import Page, PageParams
from covey.server.api.parameters import Argument
from covey.server.public import datasets, refitting
from covey.server.public.datasets import PublicDataset
from covey.server.public.refitting import Refitted


class PublicDatasetName(Value):
    name: Annotated[str, Field(max_length=200), Argument("From `covey public list`.", "NAME")]


class RemovedDataset(Value):
    name: str
    episodes: int


@operation(
    "GET", "/public", Scope.TRAINING_READ, command=CliCommand("public list", list_name="datasets")
)
def list_public(caller: Caller, request: PageParams) -> Page[PublicDataset]:
    """List the public datasets, and whether they may be used. Subjects take subjects:read."""
    with caller.fleet.reading() as connection:
        listed = datasets.listed(caller.fleet, connection)
    if not caller.may(Scope.SUBJECTS_READ):
        listed = list(map(_without_subjects, listed))
    return request.of([dataset for dataset in listed if request.matches(dataset.name)])


def _without_subjects(dataset: PublicDataset) -> PublicDataset:
    obstacle = "ask the privacy officer" if dataset.obstacle else None
    return dataset.model_copy(update={"subjects": (), "obstacle": obstacle})


@operation(
    "POST",
    "/public/remove",
    Scope.TRAINING_WRITE,
    Scope.SUBJECTS_WRITE,
    command=CliCommand("public remove", "Removed {result.name}. Episodes: {result.episodes:,}."),
)
def remove_public(caller: Caller, request: PublicDatasetName) -> RemovedDataset:
    """Destroy a public dataset, in backups too. Policies keep what they learned from it."""
    return RemovedDataset(name=request.name, episodes=datasets.remove(caller.fleet, request.name))


@operation(
    "POST",
    "/public/refit",
    Scope.TRAINING_WRITE,
    command=CliCommand(
        "public refit",
        "Episodes: {result.episodes:,}. Next, run `covey validate {out}`.",
        out_name="file",
    ),
    slow=True,
    gives_file=True,
)
def refit(caller: Caller, request: Value) -> Refitted:
    """Fit a new policy to the public episodes in use. It descends from no earlier policy."""
    return refitting.refit(caller.fleet, caller.output("policy.onnx"))

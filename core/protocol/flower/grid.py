"""What Covey's two Grids share: a run to make messages in."""

from flwr.app import Context, Message, RecordDict
from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.serverapp import Grid, ServerApp
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

SERVER_NODE = SUPERLINK_NODE_ID


class PollingGrid(Grid):
    """Covey pushes and pulls messages itself. A node's newer message replaces its older one."""

    def __init__(self, run: int = 1) -> None:
        enter_run(run)
        self._run = Run.create_empty(run)

    def serve(self, app: ServerApp) -> None:
        app(self, context(SERVER_NODE, self._run.run_id))

    def set_run(self, run: Run) -> None:
        self._run = run

    @property
    def run(self) -> Run:
        return self._run

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)


def enter_run(run: int = 1) -> None:
    """Flower makes no message outside a run, and keeps the run in a global."""
    TaskIdentity.task_id = TaskIdentity.run_id = run
    TaskIdentity.node_id = SERVER_NODE


def ensure_run() -> None:
    """Let Flower make messages, without disturbing a run that is under way."""
    try:
        _ = TaskIdentity.run_id
    except RuntimeError:
        enter_run()


def context(node: int, run: int = 1) -> Context:
    return Context(run, node, {}, RecordDict(), {})


def name(message: Message, identifier: str) -> None:
    vars(message.metadata)["_message_id"] = identifier

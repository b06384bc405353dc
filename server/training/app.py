"""The Flower ServerApp."""

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from covey.server.training.federated_run import FederatedRun


def server_app(run: FederatedRun) -> ServerApp:
    app = ServerApp()

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        run.run(grid)

    return app

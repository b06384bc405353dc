"""The Flower ClientApp."""

import logging
from collections.abc import Callable

from flwr.app import Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp


def client_app(answer: Callable[[Context, RecordDict], RecordDict]) -> ClientApp:
    """`answer` is `Robot.answer`, of the robot at the context's node."""
    app = ClientApp()

    @app.train()
    def train(message: Message, context: Context) -> Message:
        try:
            return Message(answer(context, message.content), reply_to=message)
        except Exception:  # Flower would send the exception's text to the server
            logging.getLogger(__name__).exception("the robot cannot answer")
            return Message(Error(0), reply_to=message)

    return app

"""Covey on one robot."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import Self, get_args

from flwr.app import RecordDict

from covey.client.budget import BelowFloorError, BudgetLostError
from covey.client.directory import RobotDirectory, Settings
from covey.client.door import Door
from covey.client.recorder import Recorder
from covey.client.review import finished_days
from covey.client.slots import Slots
from covey.client.trainer import Request, Trainer
from covey.client.updater import update
from covey.core import wire
from covey.core.clock import Clock
from covey.core.consent import Purpose
from covey.core.contract import PolicyContract
from covey.core.errors import InputError, RefusedError
from covey.core.files import claim_folder, remove
from covey.core.gateway import ErasureReceipt, Gateway
from covey.core.identity import sign
from covey.privacy.protocol import Declined
from covey.privacy.randomness import Keystream

_log = logging.getLogger(__name__)
_REQUESTS = get_args(Request)


class Robot:
    def __init__(self, path: Path, clock: Clock, noise: Keystream | None = None) -> None:
        """Only the lab gives `noise`, to make a simulation repeatable."""
        self.directory = RobotDirectory(path)
        self.name = self.directory.settings.name
        self.recorder = Recorder(self.directory)
        self.slots = Slots(self.directory.policies)
        self.trainer = Trainer(self.directory, noise or Keystream())
        self._door, self._clock = Door(self.directory, clock), clock

    @classmethod
    def create(
        cls, path: Path, settings: Settings, clock: Clock, noise: Keystream | None = None
    ) -> Self:
        claim_folder(path)
        RobotDirectory.create(path, settings)
        robot = cls(path, clock, noise)
        robot.trainer.budget.open_account()
        return robot

    def sync(self, gateway: Gateway) -> None:
        """Take the owner's wishes, send what they allow, and install the assigned release."""
        orders = gateway.orders()
        self.directory.update_state(consent=orders.consent)
        if orders.erasures or Purpose.TRAIN not in orders.consent:
            self.trainer.forget()
        for erasure in orders.erasures:
            self.recorder.erase()
            remove(self.directory.sent)  # the budget stays, or it could be spent again
            signature = sign(self.directory.signing_key, "erasure", erasure.encode())
            self._door.send_receipt(gateway, ErasureReceipt(erasure=erasure, signature=signature))
        try:
            update(self.directory, gateway, self._clock.now())
        except RefusedError as error:
            _log.warning("%s keeps its policy: %s", self.name, error)
        if self.slots.active:
            self._report(gateway, self.slots.runtime().header.contract)

    def answer(self, content: RecordDict) -> RecordDict:
        """Answer a training message. What went wrong stays in the robot's own log."""
        try:
            return self._door.reply(self.trainer.answer(wire.decode(content, _REQUESTS)))
        except (RefusedError, InputError) as error:
            _log.info("%s declines: %s", self.name, error)
            declined = Declined(reason="refused")
            if isinstance(error, BelowFloorError):
                declined = Declined(reason="below its floor")
            elif isinstance(error, BudgetLostError):
                declined = Declined(reason="budget lost")
        except Exception:
            _log.exception("%s failed to train", self.name)
            declined = Declined(reason="failed")
        return self._door.reply(declined)

    def _report(self, gateway: Gateway, contract: PolicyContract) -> None:
        """A day is reviewed once, so later consent does not reach back to it."""
        reviewed = self.directory.state.reviewed
        logs = [log for log in self.recorder.logs() if log.number > reviewed]
        for day in finished_days(logs, contract, self._clock.now().date()):
            if day.clip:
                with suppress(RefusedError, InputError):
                    self._door.send_clip(gateway, day.clip, contract)
            for report in day.health:
                with suppress(RefusedError):
                    self._door.send_health(gateway, report)
            self.directory.update_state(reviewed=day.last_log)

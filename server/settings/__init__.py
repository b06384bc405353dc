"""The settings in fleet.toml. Start with `FleetSettings`."""

from pathlib import Path
from typing import Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, model_validator

from covey.compliance.reports.controller import DataController
from covey.core.system.address import Address, Url, is_loopback, split
from covey.core.values import Label, Name, Value
from covey.server.settings.console import Console
from covey.server.settings.rollout import Rules
from covey.simulation.backends.choice import MUJOCO, Backend
from covey.simulation.evidence.settings import ValidationSettings

ADDRESS = "127.0.0.1:8470"
MONITOR = "127.0.0.1:8471"


class Schedule(Value):
    run: str | None = None  # a run file, from the fleet directory
    refine: bool = False  # the run's candidate; without a run, the policy in production
    every_hours: float = Field(default=168.0, gt=0, le=24 * 366)

    @model_validator(mode="after")
    def _does_something(self) -> Self:
        if not (self.run or self.refine):
            raise ValueError("give a run file as run, or set refine = true")
        return self


class Retention(Value):
    clips_days: int = Field(default=30, ge=1, le=3650)  # from a clip's day, with all made from it
    health_days: int = Field(default=90, ge=1, le=3650)  # reports and incidents
    requests_months: int = Field(default=24, ge=1, le=1200)  # after a request or hold ends


class FleetSettings(Value):
    format: Literal[1] = 1
    name: Name
    simulated_as: str | None = None  # an installed robot, or with a slash a robot's folder
    simulator: Backend = MUJOCO
    hardware: tuple[Label, ...] = Field(min_length=1)  # the models that share the contract
    address: Address = ADDRESS  # that robots dial
    listen: Address | None = None  # else `address` if it is loopback, or its port on all interfaces
    monitor: Address = MONITOR  # for /healthz and /metrics
    database: str | None = None  # a PostgreSQL URL; else SQLite
    store: str | None = None  # an S3 URL; else the fleet directory
    vault_mirror: Path | None = None  # a folder on another disk; a backup needs it
    check_in_s: float = Field(default=30.0, ge=0.1, le=3600)  # how soon robots hear news
    certificate_days: float = Field(default=180.0, gt=0, le=3650)
    validation: ValidationSettings = ValidationSettings()
    webhook: Url | None = None  # takes alerts
    rollout: Rules = Rules()
    retention: Retention = Retention()
    schedule: Schedule | None = None
    console: Console = Console()
    controller: DataController = DataController()

    @property
    def listening(self) -> str:
        host, port = split(self.address)
        return self.listen or (self.address if is_loopback(host) else f"[::]:{port}")

    @property
    def is_trial(self) -> bool:
        """Whether only this machine is meant to reach the server, directly or through a proxy."""
        hosts = [split(address)[0] for address in (self.address, *self.listeners.values())]
        if self.console.enabled:
            hosts.append(urlsplit(self.console.origin).hostname or "")
        return all(map(is_loopback, hosts))

    @property
    def listeners(self) -> dict[str, str]:
        """Each address that the server binds, by the name of its setting."""
        console = {"console.listen": self.console.listen} if self.console.enabled else {}
        return {"listen": self.listening, "monitor": self.monitor} | console

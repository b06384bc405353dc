"""Whether the robot may train now. Where sources differ the worst counts, and unknown means no."""

import json
import os
import pkgutil
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from covey.client.settings import FILE, Conditions, Readings
from covey.core.errors import InputError
from covey.core.protocol.gateway import NotReadyReason
from covey.core.system.files import check

Callback: TypeAlias = Callable[[], Mapping[str, object] | Readings]

SOURCE_S = 0.75  # for a command to answer: a sample can grow twice as old
MAX_BYTES = 2**16


@dataclass(frozen=True)
class Reason:
    kind: NotReadyReason
    text: str


@dataclass(frozen=True)
class Sample:
    readings: Readings
    faults: tuple[str, ...] = ()  # of the sources


def not_ready_reasons(sample: Sample, limits: Conditions) -> list[Reason]:
    now, least, most = sample.readings, limits.least_battery_percent, limits.most_temperature_c
    reasons = [Reason("conditions unknown", fault) for fault in sample.faults]
    if unknown := [name for name, value in now if value is None]:
        text = f"nothing reports {', '.join(unknown)}; see [conditions] in robot.toml"
        reasons.append(Reason("conditions unknown", text))
    if now.charging is False:
        reasons.append(Reason("not charging", "it is not charging"))
    if now.idle is False:
        reasons.append(Reason("busy", "it is not idle"))
    if now.battery_percent is not None and now.battery_percent < least:
        reasons.append(Reason("battery low", f"its battery is below {least:g}%"))
    if now.temperature_c is not None and now.temperature_c > most:
        reasons.append(Reason("too hot", f"it is above {most:g} degrees Celsius"))
    if now.unmetered is False:
        reasons.append(Reason("metered network", "its network is metered"))
    return reasons


def worst(readings: Sequence[Readings]) -> Readings:
    def of(name: str) -> object:
        known = [value for reading in readings if (value := getattr(reading, name)) is not None]
        return (max if name == "temperature_c" else min)(known, default=None)

    return Readings.model_validate({name: of(name) for name in Readings.model_fields})


class Sensor:
    def __init__(
        self, folder: Path, settings: Conditions, callback: Callback | None = None
    ) -> None:
        self._folder, self._settings, self._callback = folder, settings, callback
        if callback is None and settings.callback:
            try:
                self._callback = pkgutil.resolve_name(settings.callback)
            except (ImportError, AttributeError, ValueError) as error:
                raise InputError(f"robot.toml: conditions.callback: {error}") from None

    def sample(self) -> Sample:
        readings, faults = [self._settings.assume], []
        for source in self._power_supplies, self._file, self._command, self._called:
            try:
                readings += source()
            except (InputError, OSError) as error:
                faults.append(str(error))
        return Sample(worst(readings), tuple(faults))

    def _power_supplies(self) -> Iterator[Readings]:
        """As the kernel's sysfs-class-power describes them."""
        mains, folder = [], self._settings.power_supply
        for supply in sorted(Path(folder).glob("*/")) if folder else ():
            if _attribute(supply, "scope") == "Device" or _attribute(supply, "present") == "0":
                continue  # a gamepad's battery, or an empty bay
            if _attribute(supply, "type") != "Battery":
                mains.append(_attribute(supply, "online"))
                continue
            percent, tenths = _number(supply, "capacity"), _number(supply, "temp")
            yield Readings(
                charging=_CHARGING.get(_attribute(supply, "status") or ""),
                battery_percent=None if percent is None else min(max(percent, 0), 100),
                temperature_c=None if tenths is None else tenths / 10,
            )
        if known := [main for main in mains if main]:
            yield Readings(charging=any(flag != "0" for flag in known))

    def _file(self) -> Iterator[Readings]:
        path = self._folder / self._settings.file
        if not self._settings.file or (self._settings.file == FILE and not path.exists()):
            return
        if abs(time.time() - path.stat().st_mtime) > (most_s := self._settings.file_age_s):
            raise InputError(f"{path}: not written in the last {most_s:g} s")
        try:
            yield _parsed(_head(path), path)
        except InputError:
            time.sleep(0.05)  # it may have been half written
            yield _parsed(_head(path), path)

    def _command(self) -> Iterator[Readings]:
        if not (command := self._settings.command):
            return
        with subprocess.Popen(
            command,
            cwd=self._folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            start_new_session=True,
        ) as child:
            try:
                output, _ = child.communicate(timeout=SOURCE_S)
            except subprocess.TimeoutExpired:
                with suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)
                raise InputError(f"{command[0]}: no answer in {SOURCE_S:g} s") from None
        if child.returncode:
            raise InputError(f"{command[0]}: it ended with status {child.returncode}")
        yield _parsed(output, command[0])

    def _called(self) -> Iterator[Readings]:
        if self._callback:
            try:
                fields = self._callback()
            except Exception as error:  # the integrator's code
                raise InputError(f"the callback raised {error!r}") from None
            yield check(Readings, fields, "the callback")


_CHARGING = {"Charging": True, "Full": True, "Not charging": True, "Discharging": False}


def _parsed(data: bytes, source: object) -> Readings:
    if len(data) > MAX_BYTES:
        raise InputError(f"{source}: more than {MAX_BYTES:,} bytes")
    try:
        fields = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{source}: not JSON ({error})") from None
    if isinstance(fields, dict):  # a robot's state file may hold much else
        fields = {name: value for name, value in fields.items() if name in Readings.model_fields}
    return check(Readings, fields, source)


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(MAX_BYTES + 1)


def _attribute(supply: Path, name: str) -> str | None:
    with suppress(OSError, ValueError):
        return (supply / name).read_text().strip()
    return None


def _number(supply: Path, name: str) -> int | None:
    with suppress(ValueError):
        return int(_attribute(supply, name) or "")
    return None

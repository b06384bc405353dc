"""covey erasure."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from covey.cli.console import FleetFolder, Json, answer, progress_bars, show, table, tell
from covey.core.errors import InputError, RefusedError
from covey.core.text import dates

if TYPE_CHECKING:
    from covey.compliance.requests.subject_requests import Request
    from covey.core.protocol.gateway import Period
    from covey.server.fleet import Fleet

app = typer.Typer(help="Subjects' requests: erasure, access, restriction.", no_args_is_help=True)

Subject = Annotated[str, typer.Argument(metavar="SUBJECT")]
Name = Annotated[str, typer.Argument(metavar="REQUEST", help="Its id.")]
_TIME = "A day in UTC, or a time with its zone: 2027-01-31T14:00+01:00."
Since = Annotated[str | None, typer.Option(metavar="TIME", help=_TIME)]
Until = Annotated[str | None, typer.Option(metavar="TIME", help="A day counts to its end.")]
Step = Literal[
    "acknowledged",
    "identity-checked",
    "identity-not-shown",
    "extended",
    "refused",
    "replied",
    "recipient-notified",
    "lifted",
]


@app.command()
def request(
    subject: Subject,
    kind: Annotated[
        Literal["erasure", "access", "portability", "restriction"],
        typer.Option(help="What they ask for."),
    ] = "erasure",
    received: Annotated[str | None, typer.Option(metavar="DATE", help="If not today.")] = None,
    law: Annotated[Literal["gdpr", "ccpa"], typer.Option(help="It sets the due date.")] = "gdpr",
    channel: Annotated[str | None, typer.Option(help="How it came, such as email.")] = None,
    unverified: Annotated[
        bool, typer.Option("--unverified", help="Only restrict, until the identity is checked.")
    ] = False,
    identity: Annotated[
        str | None,
        typer.Option("--identity-checked", metavar="HOW", help="Record that you checked who asks."),
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask first on a terminal.")] = False,
    site: Annotated[str | None, typer.Option(help="For a visitor: where they were.")] = None,
    since: Since = None,
    until: Until = None,
    fleet: FleetFolder = Path(),
    as_json: Json = False,
) -> None:
    """Enter a request. An erasure ends all consent, and cannot be undone."""
    from covey.server import erasures

    server, visit = opened(fleet), period_of(since, until)
    day = None if received is None else dates.read_day(received, "--received")
    if kind == "erasure" and not (unverified or yes) and sys.stdin.isatty():
        _show_what_goes(server, subject, site, visit)
        if identity is None:
            question = "How did you check who is asking? (Leave it empty if you have not)"
            identity = typer.prompt(question, "", show_default=False, err=True).strip() or None
        unverified = identity is None
        question = "Only restrict this until you have?" if unverified else "Erase this for good?"
        typer.confirm(question, abort=True, err=True)
    made = erasures.request(
        server,
        subject,
        law,
        kind=kind,
        received=day,
        channel=channel,
        verified=not unverified,
        identity=identity,
        site=site,
        visit=visit,
    )
    robots = ", ".join(dict.fromkeys(span.robot for span in made.spans)) or "no robot"
    text = f"Request {made.id} is due on {made.due}. It covers {robots}"
    if unverified:
        text += f". It waits for `covey erasure note {made.id} identity-checked HOW`"
    answer(as_json, _fields(made), text)


@app.command()
def run(fleet: FleetFolder = Path(), as_json: Json = False) -> None:
    """Erase now, and apply retention. A running server does so by itself."""
    from covey.server import erasures

    _print(found := erasures.run(opened(fleet)), as_json)
    for request in found:
        if any(store.failure for store in request.stores.values()):
            raise RefusedError(f"request {request.id}: {'; '.join(request.obstacles)}")


@app.command("list")
def list_requests(fleet: FleetFolder = Path(), as_json: Json = False) -> None:
    """Show every request, the open ones first."""
    from covey.compliance.requests import subject_requests

    with opened(fleet).reading() as connection:
        _print(subject_requests.listed(connection), as_json)


@app.command("show")
def show_request(name: Name, fleet: FleetFolder = Path(), as_json: Json = False) -> None:
    """Show one request, store by store and robot by robot."""
    from covey.compliance.requests import disclosures, scope, subject_requests
    from covey.server.rights import affected_models

    with opened(fleet).reading() as connection:
        found = subject_requests.find(connection, name)
        told = disclosures.recipients(connection, scope.present(connection, found), found)
        models = affected_models.of_request(connection, found, found.entered)
    if as_json:
        listed = [recipient.model_dump(mode="json") for recipient in told]
        reached = models.model_dump(mode="json")
        print(json.dumps(_fields(found) | {"recipients": listed, "models": reached}))
        return
    rows: list[tuple[str, object]] = [
        ("Request", f"{found.id}: {found.kind} under the {found.law.upper()}"),
        ("Subject", found.subject + (f", a visitor at {found.site}" if found.site else "")),
        ("Received", f"{found.received}" + (f", by {found.channel}" if found.channel else "")),
        ("Due", f"{found.due}; the law's own deadline is {found.legal_deadline}"),
        ("Status", found.status),
        ("Answered", found.answered or "not yet"),
    ]
    rows += [(f"  {event.day}", f"{event.step}: {event.note}") for event in found.events]
    for store, state in found.stores.items():
        if state.erased or state.held or state.failure:
            facts = [f"{state.erased} erased", *[f"{state.held} held"] * bool(state.held)]
            rows.append((f"  {store}", ", ".join(facts)))
    for robot, reply in found.robots.items():
        rows.append(
            (
                f"  {robot}",
                ". ".join(filter(None, (reply.state, reply.reason, reply.count_in_words))),
            )
        )
    rows += [("Waits for", obstacle) for obstacle in found.obstacles]
    rows += [("Waits for", f"the release of hold {hold}") for hold in found.holds]
    rows += [
        (
            "Recipient",
            f"{recipient.name}: "
            + (f"told on {recipient.notified}" if recipient.notified else "not told"),
        )
        for recipient in told
    ]
    runs = sorted({joined.run for joined in models.runs} | set(models.runs_by_public_episodes))
    if runs:
        rows.append(("Reached", f"run {', '.join(map(str, runs))}"))
    rows += [("Reached", f"release {release.version}: {release}") for release in models.releases]
    rows += [("Unknown", text) for text in models.unknown]
    show(rows)


@app.command()
def note(
    name: Name,
    step: Annotated[Step, typer.Argument()],
    words: Annotated[str, typer.Argument(metavar="WORDS", help="How, why or who. They are kept.")],
    on: Annotated[str | None, typer.Option(metavar="DATE", help="If not today.")] = None,
    fleet: FleetFolder = Path(),
    as_json: Json = False,
) -> None:
    """Record a step, and act on it: an identity check, an extension, a refusal or a reply."""
    from covey.compliance.requests import filing

    day = None if on is None else dates.read_day(on, "--on")
    found = filing.note(opened(fleet), name, step.replace("-", " "), words, day)  # type: ignore[arg-type]
    answer(as_json, _fields(found), f"Request {found.id} is {found.status}, and due on {found.due}")


@app.command()
def lost(
    name: Name,
    robot: Annotated[str, typer.Argument(metavar="ROBOT")],
    reason: Annotated[str, typer.Option(help="It goes on the certificate.")],
    fleet: FleetFolder = Path(),
    as_json: Json = False,
) -> None:
    """Stop waiting for a robot. If it comes back, it still erases."""
    from covey.server.erasures import orders

    found = orders.close_as_lost(opened(fleet), name, robot, reason)
    answer(as_json, _fields(found), f"Request {found.id} no longer waits for {robot}")


@app.command()
def certificate(
    name: Name,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", dir_okay=False, help="A .html or .json file.")
    ] = None,
    fleet: FleetFolder = Path(),
    as_json: Json = False,
) -> None:
    """Give the signed certificate. It is interim until the request is complete."""
    from covey.server.rights import certificates, signed

    issued = certificates.issue(its := opened(fleet), name)
    if out:
        signed.write(its, issued, out)
    if as_json or not out:
        print(signed.as_json(its, issued).model_dump_json(indent=None if as_json else 2))
    else:
        answer(False, None, f"{out}: {'final' if issued.completed else 'interim'} certificate")


@app.command()
def verify(
    file: Annotated[Path, typer.Argument(metavar="FILE", dir_okay=False)],
    key: Annotated[
        str | None,
        typer.Option(metavar="HEX", help="The ledger's public key, if not this fleet's."),
    ] = None,
    fleet: FleetFolder = Path(),
    as_json: Json = False,
) -> None:
    """Check the signature on a certificate."""
    from covey.server.rights import signed

    if key is None and not (fleet / "fleet.toml").exists():
        raise InputError("give the fleet's public key with --key, or its directory with --fleet")
    signed.verify_file(
        file, key := opened(fleet).public_key("ledger").hex() if key is None else key
    )
    answer(as_json, {"verified": True, "key": key}, f"{file} is as {key} signed it")


@app.command()
def export(
    name: Name,
    out: Annotated[Path, typer.Option(metavar="FILE", dir_okay=False, help="A ZIP file.")],
    fleet: FleetFolder = Path(),
    as_json: Json = False,
) -> None:
    """Answer a request for access or portability, in JSON and MCAP."""
    from covey.server.rights import exports

    with progress_bars() as progress:
        made = exports.export(opened(fleet), name, out, progress)
    left = "".join(f"; {count} left out, for {why}" for why, count in made.withheld.items())
    episodes = f"{made.public_episodes} public episodes and " if made.public_episodes else ""
    answer(as_json, made.model_dump(mode="json"), f"{out}: {episodes}{made.clips} clips{left}")


def _show_what_goes(fleet: "Fleet", subject: str, site: str | None, visit: "Period") -> None:
    from covey.compliance.requests import filing
    from covey.compliance.requests.erasable import ErasureTarget
    from covey.compliance.requests.holds import in_words
    from covey.server.rights import stores

    with fleet.reading() as connection:
        subject, spans = filing.scope_of(fleet.ledger(connection), subject, "erasure", site, visit)
        counts = stores.count(
            fleet, connection, ErasureTarget.whole("" if site else subject, spans)
        )
    tell("subject", f"{subject}, a visitor at {site}" if site else f"{subject}, whose consent ends")
    for span in spans:
        tell("to erase", f"the logs of {span.robot}, {in_words(span.period)}")
    for store, count in counts.items():
        if count:
            tell("to erase", f"{store} on the server: up to {count:,}")


def opened(path: Path) -> "Fleet":
    from covey.server.fleet import Fleet

    return Fleet(path)


def period_of(since: str | None, until: str | None) -> "Period":
    from covey.core.protocol.gateway import Period

    return Period(
        since=None if since is None else dates.read_field(since, "--since").start,
        until=None if until is None else dates.read_field(until, "--until").last,
    )


def _fields(request: "Request") -> dict[str, object]:
    return request.model_dump(mode="json") | {
        "status": request.status,
        "answered": request.answered and str(request.answered),
    }


def _print(requests: list["Request"], as_json: bool) -> None:
    if as_json:
        print(json.dumps({"requests": list(map(_fields, requests))}))
    else:
        rows = ((r.id, r.kind, r.subject, r.law, r.due, r.status, r.answered) for r in requests)
        table(("REQUEST", "KIND", "SUBJECT", "LAW", "DUE", "STATUS", "ANSWERED"), rows)

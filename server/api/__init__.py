'''Each operation on a fleet, declared once. Its route, form and command are derived from that.

To add one, write it in the module of `operations/` that has its group's other commands:

    class HoldRenewal(Value):
        id: Annotated[Name, Argument(metavar="HOLD")]
        review: Annotated[date, Option("When it must be looked at again.")]

    @operation(
        "POST", "/holds/renew", Scope.SUBJECTS_WRITE,
        command=CliCommand("hold renew", "Hold {result.id} is next reviewed on {result.review}"),
        form=Form("/holds"),
    )
    def renew_hold(caller: Caller, request: HoldRenewal) -> Hold:
        """Record that a hold was reviewed, and still stands."""

That gives `POST /api/v1/holds/renew`, an action for a template's `ui.form("/holds/renew")`, and
`covey hold renew HOLD --review DATE` with `--fleet`, `--server` and `--json`. A page calls it as
`renew_hold(context.caller, request)`. Start reading in `operation.py`, then `parameters.py`.

`console/actions.py` derives the routes and forms, and `cli/shared/derived.py` the commands. A new
group of commands also needs a row in `cli/main.py`. Nothing here imports the console or FastAPI.
'''

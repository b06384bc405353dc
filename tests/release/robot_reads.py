"""List the fields of the JSON that a robot downloads, each with the values that it may take.

A robot refuses a field or a value that it does not know. Class names are not sent, so a renamed
class may be renamed in the list too. To record a release, unpack it and:

    PYTHONPATH=RELEASE/.typing python tests/release/robot_reads.py > tests/release/robot_reads.txt
"""

import json

from pydantic.json_schema import models_json_schema

from covey.core.policy.manifest import Manifest
from covey.core.protocol.gateway import Enrolment
from covey.core.release_file.bundle import Assignment
from covey.core.runtime import PolicyHeader
from covey.core.transparency.signed_tree_head import Growth

DOWNLOADED = Assignment, Enrolment, Growth, Manifest, PolicyHeader
_REMARKS = "title", "description", "default"


def robot_reads():
    _, schema = models_json_schema([(model, "serialization") for model in DOWNLOADED])
    for name, definition in schema["$defs"].items():
        for field, allowed in definition.get("properties", {"": definition}).items():
            rules = {key: value for key, value in allowed.items() if key not in _REMARKS}
            yield f"{name}.{field} {json.dumps(rules, sort_keys=True)}"


if __name__ == "__main__":
    print(*sorted(robot_reads()), sep="\n")

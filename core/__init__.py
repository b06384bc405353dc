"""What robot and server must agree on. Start with `episode` and `policy`, and then `protocol`.

Every other folder imports this one first, because Flower and onnxruntime read their telemetry
switches when they are imported.
"""

import os

os.environ.update(
    FLWR_TELEMETRY_ENABLED="0",
    FLWR_DISABLE_UPDATE_CHECK="1",
    ORT_DISABLE_TELEMETRY="1",
)

"""Take people out of pictures, speech and text. Whatever fails raises, and nothing leaves.

Start with `files`, which chooses between `video`, `speech` and `text`.
"""

import os

# Each is read on import, and is on by default.
os.environ.update(
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_UPDATE_CHECK="1",
    TLDEXTRACT_PUBLIC_SUFFIX_LIST_URLS="",
    USE_HUB_KERNELS="NO",
)

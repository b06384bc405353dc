"""python -m covey.core.package FOLDER finishes a package, without hurrying."""

import os
import sys
from pathlib import Path

from covey.core.errors import InputError
from covey.core.package.finishing import finish

if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    os.nice(5)
    try:
        finish(Path(sys.argv[1]))
    except InputError as error:
        sys.exit(str(error))

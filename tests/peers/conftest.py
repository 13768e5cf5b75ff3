import os
import sys
from importlib.metadata import version

from packaging.version import Version

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL reports each trainer that is made.
os.environ["USE_HUB_KERNELS"] = "0"  # Mamba would look for kernels on the hub.

# Under `make test-transformers`, hide a package that only the newest release needs, and can import.
if Version(version("transformers")) < Version("5.27"):
    sys.modules["kernels"] = None

"""Identity, Controller and Node: translate a request, call `volumes`, translate the answer."""

import os

# Read when grpc is first imported. Its fork handlers make some programs fail to start from a handler.
os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"
# It would log each refused connection, and not as JSON.
os.environ.setdefault("GRPC_VERBOSITY", "ERROR")

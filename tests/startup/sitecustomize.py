"""Without a GPU, each process that a test starts imports this."""

import quick_collector  # noqa: F401

"""Gives each child the hard limit on open files that many containers have."""

import resource

resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))

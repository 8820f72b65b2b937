"""Flags and environment variables.

Each setting is declared once, in `topics/`. Its flag, its variables, its `--help` entry and its row
in docs/configuration.md all come from that declaration.
"""

from plimsoll_launcher.settings.fields import Topic, flag
from plimsoll_launcher.settings.schema import Settings, declaration, variables

__all__ = ["Settings", "Topic", "declaration", "flag", "variables"]

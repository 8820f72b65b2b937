"""Flags and environment variables.

Each setting is declared once. Its flag, its variables, its `--help` entry and its row in
docs/configuration.md all come from that declaration.
"""

from plimsoll_launcher.settings.schema import Settings, Topic, flag, spelling, variables

__all__ = ["Settings", "Topic", "flag", "spelling", "variables"]

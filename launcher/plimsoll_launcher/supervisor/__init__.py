"""Starts, watches and stops the processes on this machine."""

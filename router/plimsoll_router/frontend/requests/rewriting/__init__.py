"""Rewrites the parts of a JSON schema that llguidance would refuse, in forms that it accepts."""

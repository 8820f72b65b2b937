"""The declaration of every setting, with one module for each section of `--help`."""

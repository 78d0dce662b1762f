"""A stand-in for a stock AINode checkout: just the names that the plugin uses."""

import pkgutil

# A real checkout holds a copy of the client's files. This one borrows the installed ones.
__path__ = pkgutil.extend_path(__path__, __name__)

"""The SQL table function `fleet_forecast`: its Java source, and what builds and registers it."""

from .build import InstallError
from .install import CheckFailed, Server, install_function

__all__ = ["CheckFailed", "InstallError", "Server", "install_function"]

from __future__ import annotations

import ssl

from ...tuning.file import SettingsError
from ...tuning.settings import Settings


def tls_context(settings: Settings, server: bool) -> ssl.SSLContext | None:
    """As in stock AINode, one PEM file is our chain and what we trust. Names go unchecked."""
    if not settings["ain_internal_ssl_enabled"]:
        return None
    certificate = settings.path("ain_thrift_ssl_cert_file")
    key = settings["ain_thrift_ssl_key_file"] and settings.path("ain_thrift_ssl_key_file")
    purpose = ssl.Purpose.CLIENT_AUTH if server else ssl.Purpose.SERVER_AUTH
    context = ssl.create_default_context(purpose)
    context.check_hostname = False
    try:
        context.load_verify_locations(certificate)
        context.load_cert_chain(certificate, key, password="")
    except OSError as error:
        problem = f"ain_thrift_ssl_cert_file={certificate} with ain_thrift_ssl_key_file={key}"
        raise SettingsError([f"{problem} cannot be used: {error}"]) from None
    return context

"""A bucket's endpoint and credentials. They are the client's, which passes them to its daemon."""

import os
import re
from collections.abc import Mapping

from ckptd.errors import CheckpointError

# For each scheme, obstore's settings and the variables that give them, in order of preference.
_VARIABLES: dict[str, dict[str, tuple[str, ...]]] = {
    "s3": {
        "access_key_id": ("AWS_ACCESS_KEY_ID",),
        "secret_access_key": ("AWS_SECRET_ACCESS_KEY",),
        "session_token": ("AWS_SESSION_TOKEN",),
        "region": ("AWS_REGION", "AWS_DEFAULT_REGION"),
        "endpoint": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
        **{
            name: (f"AWS_{name.upper()}",)
            for name in (
                *("role_arn", "web_identity_token_file", "container_credentials_relative_uri"),
                *("container_credentials_full_uri", "container_authorization_token_file"),
                *("skip_signature", "virtual_hosted_style_request", "request_payer"),
                *("server_side_encryption", "sse_kms_key_id", "sse_bucket_key_enabled"),
                *("sse_customer_key_base64", "role_session_name", "sts_endpoint", "s3_express"),
            )
        },
    },
    "gs": {
        name: (f"GOOGLE_{name.upper()}",)
        for name in ("application_credentials", "service_account", "service_account_key")
    },
    "az": {
        "account_name": ("AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_ACCOUNT"),
        "account_key": ("AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_KEY"),
        "sas_key": ("AZURE_STORAGE_SAS_KEY", "AZURE_STORAGE_SAS_TOKEN"),
        "endpoint": ("AZURE_STORAGE_ENDPOINT",),
        **{
            name: (f"AZURE_{name.upper()}",)
            for name in ("client_id", "client_secret", "tenant_id", "federated_token_file")
        },
    },
}
_PREFIXES = ("AWS_", "GOOGLE_", "AZURE_")
_FILES = ("_file", "application_credentials", "service_account")
_SECRETS = ("key", "key_id", "token", "secret", "key_base64")
# Not obstore's: how many seconds a request may take.
TIMEOUT = "timeout"
_ANY_FORM = (r".*", "one line")
_FORMS = {
    TIMEOUT: (r"(?=.*[1-9])\d{1,6}(\.\d+)?", "a number of seconds above 0"),
    "endpoint": (r"https?://[^/@\s]+(/\S*)?", "like https://HOST:PORT, with no password in it"),
    "service_account_key": (r"(?s)\{.*", "the key's JSON"),
}


def from_environment(scheme: str) -> dict[str, str]:
    settings = {}
    for name, variables in {**_VARIABLES[scheme], TIMEOUT: ("CKPTD_REQUEST_SECONDS",)}.items():
        if variable := next(filter(os.environ.get, variables), None):
            value = os.environ[variable].strip()
            pattern, expected = _FORMS.get(name, _ANY_FORM)
            if not re.fullmatch(pattern, value):  # obstore would panic.
                raise CheckpointError(f"{variable} must be {expected}. Correct it, or unset it.")
            settings[name] = os.path.abspath(value) if name.endswith(_FILES) else value
    return settings


def clear_environment() -> None:
    """Or obstore would mix these variables with the settings that it is given."""
    for name in [name for name in os.environ if name.startswith(_PREFIXES)]:
        del os.environ[name]


def redacted(text: str, settings: Mapping[str, str]) -> str:
    """A server's complaint may quote the request, and a URL may hold a signature."""
    for name, value in settings.items():
        text = text.replace(value, "...") if name.endswith(_SECRETS) else text
    return re.sub(r"\?\S+", "?...", text)

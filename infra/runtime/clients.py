"""How Google's client libraries are set up, on the control VM and on the user's machine alike."""

import os
from typing import Any

import google.auth
import google.oauth2.credentials

TIMEOUT_SECONDS = 30


def credentials() -> Any:
    """The ones that Pulumi's provider would choose."""
    if token := os.environ.get("GOOGLE_OAUTH_ACCESS_TOKEN"):
        return google.oauth2.credentials.Credentials(token)
    return google.auth.default(["https://www.googleapis.com/auth/cloud-platform"])[0]


def options(api: str) -> dict[str, Any]:
    """A client's arguments. The variable that moves gcloud to another endpoint moves it too."""
    endpoint = os.environ.get(f"CLOUDSDK_API_ENDPOINT_OVERRIDES_{api.upper()}", "").rstrip("/")
    return {
        "credentials": credentials(),
        "transport": "rest",
        "client_options": {"api_endpoint": endpoint or f"{api}.googleapis.com"},
    }

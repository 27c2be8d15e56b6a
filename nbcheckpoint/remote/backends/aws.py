"""Finds credentials, the region and the endpoint as the AWS tools do, for S3 and DynamoDB."""

import os
from datetime import timedelta
from typing import Any

from botocore.configprovider import ConfiguredEndpointProvider
from botocore.loaders import create_loader
from botocore.session import Session

# The `dynamodb` extra does not install obstore.
lazy from obstore.auth.boto3 import Boto3CredentialProvider

from nbcheckpoint.errors import RemoteError

# botocore renews temporary credentials at least this long before they expire.
_CREDENTIAL_LIFETIME = timedelta(minutes=10)
# Sessions share the parsed API descriptions, because each failed request causes a new session.
_DATA_LOADER = create_loader()


def create_session(profile: str | None, region: str | None) -> Any:
    """Return a botocore session. `profile` and `region` override the user's configuration."""
    session = Session(profile=profile)
    session.register_component("data_loader", _DATA_LOADER)
    if region := region or os.environ.get("AWS_REGION"):
        session.set_config_variable("region", region)
    return session


def resolve_s3_arguments(profile: str | None, options: dict[str, str]) -> dict[str, Any]:
    """Return the `config` and `credential_provider` of an `S3Store` that uses `profile`.

    Args:
        profile: The name of an AWS profile, or None for the one that the AWS tools would use.
        options: obstore's options without the `aws_` prefix. They override the profile's.

    Raises:
        RemoteError: No source has credentials.
    """
    session = create_session(profile, options.get("region") or options.get("default_region"))
    if session.get_credentials() is None:
        raise RemoteError(
            "no AWS credentials were found; run `aws configure` or `aws sso login`, "
            "or set AWS_PROFILE"
        )
    defaults = {"region": session.get_config_variable("region")}
    if options.keys().isdisjoint(("endpoint", "endpoint_url")) and "AWS_ENDPOINT" not in os.environ:
        defaults["endpoint"] = ConfiguredEndpointProvider(
            session.full_config, session.get_scoped_config(), "s3"
        ).provide()
    return {
        "config": {name: value for name, value in defaults.items() if value} | options,
        "credential_provider": Boto3CredentialProvider(session, ttl=_CREDENTIAL_LIFETIME),
    }

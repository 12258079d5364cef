"""Works out how this process reaches a cloud right now: its keys, endpoint, proxy and certificates.

Keys expire while a job runs, and a volume has neither the job's environment nor its files. So
nothing keeps settings for long. `current` is asked before each request, and what it returns stands
on its own: it holds keys or a token, and the text of certificates, but no need for a file or a
program. The caller hands just that to a volume.

Keys that are in the environment are left to obstore, which reads them itself. All others are found
by the cloud's own SDK, so profiles, SSO and workload identity work as they do in its other tools.
"""

import contextlib
import errno
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any
from urllib.request import getproxies_environment

from ..messages.files import CloudSettings

PREFIXES = {
    "s3": ("AWS_",),
    "gs": ("GOOGLE_", "SERVICE_ACCOUNT"),
    "az": ("AZURE_", "IDENTITY_ENDPOINT"),
}
ASK_AGAIN_SECONDS = 30  # an SDK may run a program each time that it is asked for keys

# obstore reads these from variables such as AWS_TIMEOUT, but not once it is given any one of them.
_CLIENT_OPTIONS = re.compile(
    r"allow_(http|invalid_certificates)|(connect_|read_|pool_idle_)?timeout|default_content_type"
    r"|http[12]_only|http2_keep_alive_(interval|timeout|while_idle)|http2_max_frame_size"
    r"|pool_max_idle_per_host|proxy_(url|ca_certificate|excludes)|randomize_addresses|user_agent"
)
_ENDPOINTS = {  # the first that is set counts
    "s3": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
    "gs": ("GOOGLE_BASE_URL",),
    "az": ("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT"),
}
_SERVICE_ACCOUNT_FILES = {
    "GOOGLE_SERVICE_ACCOUNT",
    "GOOGLE_SERVICE_ACCOUNT_PATH",
    "SERVICE_ACCOUNT",
}

Strings = dict[str, str]
Source = Callable[[], Strings]  # returns obstore's configuration, with keys that are valid now

_environment_lock = threading.Lock()
_asking = {scheme: threading.Lock() for scheme in PREFIXES}
_answers: dict[str, tuple[Source, float, Strings]] = {}  # the last one, and when it was given


def current(scheme: str) -> CloudSettings:
    """Return this process's settings for a kind of storage, such as "s3". It may block.

    Raises:
        OSError: With EACCES if there are no keys, and EIO if they could not be fetched.
    """
    with _environment_lock:
        variables = _variables(scheme)
    for name in variables.keys() & _SERVICE_ACCOUNT_FILES:
        variables["GOOGLE_SERVICE_ACCOUNT_KEY"] = _read(variables.pop(name))
    config = dict(_ask(scheme, variables))
    authorities = config.pop("ca_bundle", "")
    endpoint = config.get("endpoint") or _first(variables, *_ENDPOINTS[scheme])
    options = _client_options(variables, endpoint, authorities)
    return CloudSettings(variables, config, options, endpoint)


def is_on(variables: Strings, name: str) -> bool:
    return variables.get(name, "").lower() in ("1", "true", "on", "yes", "y")


def forget_keys() -> None:
    """Make `current` start its search afresh. Call it when a server has refused the keys."""
    _source.cache_clear()


@contextlib.contextmanager
def as_environment(scheme: str, variables: Strings) -> Iterator[None]:
    """Replace this process's variables for one kind of storage during the block.

    obstore always reads the environment when it creates a client. An argument can override a
    variable but cannot unset it, so a volume has to hide its own.
    """

    def become(wanted: Strings) -> None:
        present = _variables(scheme)
        for name in present.keys() - wanted.keys():
            del os.environ[name]
        for name, value in wanted.items() - present.items():
            if name.startswith(PREFIXES[scheme]):
                os.environ[name] = value

    with _environment_lock:
        before = _variables(scheme)
        try:
            become(variables)
            yield
        finally:
            become(before)


def _variables(scheme: str) -> Strings:
    return {n: v for n, v in os.environ.copy().items() if n.startswith(PREFIXES[scheme])}


def _first(variables: Strings, *names: str) -> str:
    for name in names:
        if variables.get(name):
            return variables[name]
    return ""


# The network


def _client_options(variables: Strings, endpoint: str, authorities: str) -> Strings:
    """Return the options of the HTTP client. `authorities` is a file of certificates, or ""."""
    options = {}
    protocol = "https"
    if endpoint.startswith("http://"):  # obstore refuses plain HTTP unless it is told
        protocol = "http"
        options["allow_http"] = "true"
    proxies = getproxies_environment()
    proxy = _first(proxies, protocol, "all")
    if proxy:
        options["proxy_url"] = proxy
        options["proxy_excludes"] = proxies.get("no", "")
    authorities = variables.get("AWS_CA_BUNDLE") or authorities
    if not authorities and os.path.isfile(os.environ.get("SSL_CERT_FILE", "")):
        authorities = os.environ["SSL_CERT_FILE"]
    if authorities and protocol == "https":
        options["root_certificate"] = _read(authorities)
    for name, value in variables.items():
        option = name.partition("_")[2].lower()
        if _CLIENT_OPTIONS.fullmatch(option):
            options[option] = value
    return options


def _read(path: str) -> str:
    try:
        return Path(path).expanduser().read_text(errors="replace")
    except OSError as error:  # it must not pass for a missing object
        raise OSError(errno.EINVAL, f"cannot read {path}: {error.strerror}") from None


# Keys


def _ask(scheme: str, variables: Strings) -> Strings:
    """Return what the cloud's chain of credentials gives, and ask it only now and then."""
    with _asking[scheme]:
        try:
            source = _source(scheme, frozenset(variables.items()), _file_stamps(scheme, variables))
            last_source, asked_at, config = _answers.get(scheme, (None, 0.0, {}))
            if source is not last_source or time.time() - asked_at > ASK_AGAIN_SECONDS:
                config = source()
                _answers[scheme] = source, time.time(), config
            return config
        except ImportError as error:
            raise OSError(
                errno.EACCES,
                f"its keys must be looked up with {error.name}, which is not installed. Install "
                "meshstore's `cloud` extra.",
            ) from None
        except Exception as error:
            # Each SDK has classes of its own for a token service that did not answer.
            is_passing = re.search("Connect|Timeout|Transport|ServiceRe", type(error).__name__)
            code = errno.EIO if is_passing else errno.EACCES
            why = getattr(error, "strerror", None) or error
            raise OSError(code, f"its keys could not be looked up: {why}") from None


def _file_stamps(scheme: str, variables: Strings) -> tuple[object, ...]:
    """Return a value that changes when a file with keys is rewritten."""
    paths = []
    if scheme == "s3":
        paths = _aws_files(variables)
    elif scheme == "gs":
        paths = [_first(variables, "GOOGLE_APPLICATION_CREDENTIALS")]
    stamps = []
    for path in paths:
        with contextlib.suppress(OSError):
            status = os.stat(path)
            stamps.append((path, status.st_ino, status.st_size, status.st_mtime_ns))
    return tuple(stamps)


@lru_cache(maxsize=8)
def _source(scheme: str, items: frozenset[tuple[str, str]], stamps: object) -> Source:
    """Return the source of keys. It lives on, as an SDK renews what it has handed out."""
    return {"s3": _aws, "gs": _google, "az": _azure}[scheme](dict(items))


def _aws_files(variables: Strings) -> list[str]:
    config = variables.get("AWS_CONFIG_FILE", "~/.aws/config")
    credentials = variables.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials")
    return [os.path.expanduser(config), os.path.expanduser(credentials)]


def _aws(variables: Strings) -> Source:
    # botocore does not know AWS_METADATA_ENDPOINT, which is obstore's own.
    has_keys = bool(_first(variables, "AWS_ACCESS_KEY_ID", "AWS_METADATA_ENDPOINT"))
    needs_keys = not has_keys and not is_on(variables, "AWS_SKIP_SIGNATURE")
    if not needs_keys and not any(map(os.path.exists, _aws_files(variables))):
        return dict
    import botocore.session

    session = botocore.session.Session()
    config = _aws_profile(session, variables)
    if not needs_keys:
        return lambda: config
    credentials = session.get_credentials()
    if credentials is None:
        raise LookupError("there are none. Set AWS_PROFILE, or AWS_ACCESS_KEY_ID and its secret.")

    def renewed() -> Strings:
        keys = credentials.get_frozen_credentials()
        credential = {"access_key_id": keys.access_key, "secret_access_key": keys.secret_key}
        if keys.token:
            credential["session_token"] = keys.token
        return config | credential

    return renewed


def _aws_profile(session: Any, variables: Strings) -> Strings:
    """Return what the profile says of the server, where no variable overrides it."""
    profile = session.get_scoped_config()
    config = {"ca_bundle": profile.get("ca_bundle")}
    if not _first(variables, "AWS_REGION", "AWS_DEFAULT_REGION"):
        config["region"] = profile.get("region")
    if not _first(variables, *_ENDPOINTS["s3"]):
        services = session.full_config.get("services", {}).get(profile.get("services"), {})
        config["endpoint"] = services.get("s3", {}).get("endpoint_url", profile.get("endpoint_url"))
    return {name: value for name, value in config.items() if value}


def _google(variables: Strings) -> Source:
    has_keys = any(re.search("SERVICE_ACCOUNT|BEARER_TOKEN", name) for name in variables)
    if has_keys or is_on(variables, "GOOGLE_SKIP_SIGNATURE"):
        return dict
    import google.auth
    from google.auth.transport.requests import Request

    credentials: Any = google.auth.default(["https://www.googleapis.com/auth/cloud-platform"])[0]

    def renewed() -> Strings:
        if not credentials.valid:
            credentials.refresh(Request())
        return {"bearer_token": credentials.token}

    return renewed


# The variables with which obstore needs no help, or which Azure's SDK would not understand.
_AZURE_KEYS = re.compile(
    r"(ACCOUNT|ACCESS|MASTER|SAS)_KEY|_TOKEN$|CLIENT_SECRET|STORAGE_CLIENT_ID|MSI_|OBJECT_ID"
    r"|USE_EMULATOR|SKIP_SIGNATURE"
)


def _azure(variables: Strings) -> Source:
    if any(map(_AZURE_KEYS.search, variables)):
        return dict
    if variables.get("AZURE_STORAGE_CONNECTION_STRING"):
        config = _connection_string(variables["AZURE_STORAGE_CONNECTION_STRING"])
        return lambda: config
    from azure.identity import DefaultAzureCredential

    credential = DefaultAzureCredential()
    return lambda: {"token": credential.get_token("https://storage.azure.com/.default").token}


def _connection_string(text: str) -> Strings:
    fields = {}
    for field in text.split(";"):
        name, _, value = field.partition("=")
        fields[name.strip().lower()] = value.strip()
    if is_on(fields, "usedevelopmentstorage"):
        return {"use_emulator": "true"}
    if not _first(fields, "accountkey", "sharedaccesssignature"):
        raise ValueError("the connection string has no AccountKey and no SharedAccessSignature")
    account, endpoint = fields.get("accountname"), fields.get("blobendpoint")
    if not endpoint:
        protocol = fields.get("defaultendpointsprotocol", "https")
        endpoint = f"{protocol}://{account}.blob.{fields.get('endpointsuffix', 'core.windows.net')}"
    config = {
        "account_name": account or "unnamed",  # obstore wants one, though a signature needs none
        "account_key": fields.get("accountkey"),
        "sas_key": fields.get("sharedaccesssignature"),
        "endpoint": endpoint.rstrip("/"),
    }
    return {name: value for name, value in config.items() if value}

"""Creates the obstore client for a bucket, and turns its errors into ones that hold no secret.

obstore takes its keys, region and endpoint from environment variables, which this package calls
*settings*. The volumes of a standing store were started with a different environment than the job
that saves. So a request to a volume carries the caller's settings, and the volume uses those
*instead of* its own.

Mixing the two could send one account's token to another account's endpoint. And a volume that used
its own settings, and had none, would ask its host's metadata service for keys and so act as a
different identity.
"""

import errno
import os
import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from functools import lru_cache
from typing import Any

from ..errors import InvalidValueError

DEFAULT_ATTEMPTS = 13  # for each request; the random pauses between them add up to about 45 s
RETRY_SECONDS = 120  # after which a request is not tried again

_PREFIXES = {
    "s3": ("AWS_",),
    "gs": ("GOOGLE_", "SERVICE_ACCOUNT"),
    "az": ("AZURE_", "IDENTITY_ENDPOINT"),
}
_SECRET_NAME = re.compile(r"KEY|TOKEN|SECRET|SAS|PASSWORD")
_STATUS = re.compile(r"status code: (\d+[\w ]*)")
_SERVERS_WORDS = re.compile(r"<Code>(.*?)</Code>(?:.*?<Message>(.*?)</Message>)?", re.DOTALL)
_NO_BUCKET = re.compile(r"NoSuchBucket|ContainerNotFound")
_REFUSED = re.compile(r"\b40[13] (Unauthorized|Forbidden)|InvalidToken|ExpiredToken")
_IN_URLS = re.compile(r"(?<=://)[^/\s]*@|(?<=\?)\S+")  # a password, or a signature

_environment_lock = threading.Lock()
# The pid of the process that has made requests. A forked child finds its parent's here.
_user_pids: set[int] = set()


def own_settings(scheme: str) -> dict[str, str]:
    """Return this process's environment variables for one kind of storage, such as "s3"."""
    with _environment_lock:
        return _variables(scheme)


class Bucket:
    """One bucket, with the settings that reach it.

    Attributes:
        client: obstore's client. Make every call to it inside `errors`.
    """

    def __init__(self, scheme: str, name: str, settings: Mapping[str, str]) -> None:
        self.scheme = scheme
        self.url = f"{scheme}://{name}"
        self.settings = settings
        self._secrets = [v for n, v in settings.items() if _SECRET_NAME.search(n) and len(v) > 3]
        try:
            self.client = _client(scheme, name, tuple(sorted(settings.items())))
        except ImportError:
            raise InvalidValueError(
                f"{self.url} is in object storage, which needs meshstore's `cloud` extra. "
                "Run `pip install obstore`."
            ) from None
        except Exception as error:
            why = f"the {_PREFIXES[scheme][0]}* variables are not valid: {self._message(error)}"
        else:
            return
        # Raised outside the handler, so that obstore's error, which may hold a key, is not chained.
        raise InvalidValueError(f"cannot use {self.url}, because {why}")

    @contextmanager
    def errors(self) -> Iterator[None]:
        """Turn obstore's errors into `OSError`s that hold no secret, even in their context."""
        if _user_pids - {os.getpid()}:  # obstore's threads are gone, so a request would never end
            raise OSError(
                errno.ECHILD,
                "this process was forked from one that had used object storage, and the storage "
                "client does not work after a fork. Start the process with the 'spawn' method.",
            )
        _user_pids.add(os.getpid())
        try:
            yield
        except Exception as error:
            explained = self._explained(error)
        else:
            return
        try:
            raise explained from None
        finally:
            explained.__context__ = None

    def _explained(self, error: Exception) -> OSError:
        """Return an `OSError` whose `errno` classifies an obstore error, with advice."""
        kind, text, words = type(error).__name__, str(error), self._message(error)
        variables = f"{_PREFIXES[self.scheme][0]}* variables"
        if _NO_BUCKET.search(text):
            return OSError(
                errno.ENXIO, f"there is no bucket {self.url}. Check the name, or create it."
            )
        if isinstance(error, FileNotFoundError) or kind == "NotFoundError":
            return OSError(errno.ENOENT, words)
        if kind in ("PreconditionError", "AlreadyExistsError"):
            return OSError(errno.ESTALE, "it has been replaced")
        if kind in ("NotSupportedError", "NotImplementedError") or "501 Not Implemented" in text:
            return OSError(errno.EOPNOTSUPP, words)
        if kind in ("PermissionDeniedError", "UnauthenticatedError") or _REFUSED.search(text):
            advice = f"Check the keys in the {variables}, and their permissions for this bucket."
            return OSError(errno.EACCES, f"access was denied ({words}). {advice}")
        if "416 Range Not Satisfiable" in text:
            return OSError(errno.ERANGE, words)
        advice = f"Check the endpoint, region and keys in the {variables}."
        if self.scheme == "s3" and "AWS_ACCESS_KEY_ID" not in self.settings:
            advice += " AWS_ACCESS_KEY_ID is not set, and profiles in ~/.aws are not read."
        return OSError(errno.EIO, f"{words}. {advice}")

    def _message(self, error: Exception) -> str:
        """Return an error's message without secrets.

        Only the status and the server's own code and message are kept where it has those, because
        the rest of a reply may repeat the request with its token.
        """
        text = str(error).partition("\n\nDebug source")[0]
        status, said = _STATUS.search(text), _SERVERS_WORDS.search(text)
        if parts := [*(status.groups() if status else ()), *(said.groups() if said else ())]:
            text = ": ".join(filter(None, parts))
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return " ".join(_IN_URLS.sub("***", text).split())[:400].rstrip(".: ")


@lru_cache(maxsize=16)
def _client(scheme: str, name: str, items: tuple[tuple[str, str], ...]) -> Any:
    from obstore import store

    settings = dict(items)
    attempts = settings.get("AWS_MAX_ATTEMPTS", str(DEFAULT_ATTEMPTS))
    if not attempts.isdecimal() or not int(attempts):
        raise ValueError("AWS_MAX_ATTEMPTS must be a number, and at least 1")
    pauses = {"init_backoff": timedelta(seconds=0.1), "max_backoff": timedelta(seconds=10)}
    retries = {
        "max_retries": int(attempts) - 1,
        "backoff": {**pauses, "base": 4},
        "retry_timeout": timedelta(seconds=RETRY_SECONDS),
    }
    # obstore refuses plain HTTP by default, but an http:// endpoint clearly asks for it.
    is_plain = any(_is_plain_endpoint(*each) for each in settings.items())
    is_decided = any(n.endswith("ALLOW_HTTP") for n in settings)
    options = {"allow_http": True} if is_plain and not is_decided else None
    kind: Any = {"s3": store.S3Store, "gs": store.GCSStore, "az": store.AzureStore}[scheme]
    with _environment(scheme, settings):
        return kind(name, retry_config=retries, client_options=options)


def _is_plain_endpoint(name: str, value: str) -> bool:
    return (
        "ENDPOINT" in name
        and not re.search("METADATA|IDENTITY|MSI", name)
        and value[:7] == "http://"
    )


@contextmanager
def _environment(scheme: str, settings: dict[str, str]) -> Iterator[None]:
    """Replace this process's variables for one kind of storage during the block.

    obstore always reads the environment when it creates a client. An argument can override a
    variable but cannot unset it. In the caller's process the settings came from the environment, so
    nothing changes there.
    """

    def become(wanted: dict[str, str]) -> None:
        present = _variables(scheme)
        for name in present.keys() - wanted.keys():
            del os.environ[name]
        for name, value in wanted.items() - present.items():
            os.environ[name] = value

    with _environment_lock:
        before = _variables(scheme)
        try:
            become({n: v for n, v in settings.items() if n.startswith(_PREFIXES[scheme])})
            yield
        finally:
            become(before)


def _variables(scheme: str) -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.startswith(_PREFIXES[scheme])}

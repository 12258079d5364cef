"""Makes the requests to a bucket: with current keys, with retries, and with no secret in an error.

Every request goes through `Bucket.request`. obstore's own retries are off, because they skip much
that is safe to repeat here, such as a delete, or a listing whose reply was cut. The one exception
is the parts of an upload, which only obstore can repeat, and does within the same bounds.

A job's volumes may have another environment than the rank that saves. So a request to one carries
the caller's `CloudSettings`, and the volume uses those *instead of* its own. Mixing the two could
send one account's token to another account's endpoint.
"""

import contextlib
import errno
import os
import random
import re
import time
from collections.abc import Callable
from datetime import timedelta
from functools import lru_cache
from typing import Any, TypeVar
from urllib.parse import urlsplit

from ..messages.files import CloudSettings
from .settings import PREFIXES, as_environment, current, forget_keys, is_on

Result = TypeVar("Result")

DEFAULT_ATTEMPTS = 13  # for each request; the random pauses between them add up to about 45 s
RETRY_SECONDS = 120  # after which a request is not tried again
FIRST_PAUSE = 0.1
LONGEST_PAUSE = 10.0

_SECRET_NAME = re.compile(r"KEY|TOKEN|SECRET|SAS|PASSWORD|CONNECTION_STRING", re.IGNORECASE)
_STATUS = re.compile(r"status code: (\d+[\w ]*)")
_SERVERS_WORDS = re.compile(r"<Code>(.*?)</Code>(?:.*?<Message>(.*?)</Message>)?", re.DOTALL)
_NO_BUCKET = re.compile(r"NoSuchBucket|ContainerNotFound")
_REFUSED = re.compile(r"\b40[13] (Unauthorized|Forbidden)|InvalidToken|ExpiredToken")
_IN_URLS = re.compile(r"(?<=://)[^/\s]*@|(?<=\?)\S+")  # a password, or a signature
_PASSING = re.compile(
    r"status code: (5\d\d|408|429)|<Code>(RequestTimeout|IncompleteBody|InternalError|SlowDown)"
    r"|HTTP error|response body|invalid \w+ response",
    re.IGNORECASE,
)
_BAD_CERTIFICATE = re.compile(r"InvalidCertificate|CERTIFICATE_VERIFY_FAILED")

# The pid of the process that has made requests. A forked child finds its parent's here.
_user_pids: set[int] = set()
_jitter = random.SystemRandom()  # the global generator is part of a training run's state


class PassingError(OSError):
    """A request failed in a way that may not happen again. It may have taken effect."""


class FinalError(Exception):
    """Raised from a client's error by work that must not be repeated."""


def _client(bucket: "Bucket", settings: CloudSettings) -> Any:
    return _store(bucket.scheme, bucket.name, settings, bucket.is_borrowed, 1)


def uploading_client(bucket: "Bucket", settings: CloudSettings) -> Any:
    """Return a client that repeats the parts of an upload itself."""
    return _store(bucket.scheme, bucket.name, settings, bucket.is_borrowed, _attempts(settings))


class Bucket:
    """One bucket. It uses the settings of the caller that `borrowed` came from, or else our own."""

    def __init__(self, scheme: str, name: str, borrowed: CloudSettings | None) -> None:
        self.scheme = scheme
        self.name = name
        self.url = f"{scheme}://{name}"
        self.is_borrowed = borrowed is not None
        self._borrowed = borrowed

    def settings(self) -> CloudSettings:
        """Return the settings for a request that is made now."""
        return self._borrowed or current(self.scheme)

    def request(
        self,
        work: Callable[[Any], Result],
        client: Callable[["Bucket", CloudSettings], Any] = _client,
    ) -> Result:
        """Call `work` with obstore's client, and again after each passing fault.

        `work` must be safe to repeat, also if a call that failed has taken effect.

        Raises:
            OSError: Its `errno` says why. It holds no secret, even in its context.
        """
        _check_not_forked()
        deadline = time.monotonic() + RETRY_SECONDS
        failures, has_renewed = 0, False
        while True:
            settings = CloudSettings()
            try:
                settings = self.settings()
                return work(client(self, settings))
            except FinalError as final:
                assert isinstance(final.__cause__, Exception)
                error = self._explained(final.__cause__, settings)
                break
            except Exception as raw:
                error = self._explained(raw, settings)
            if error.errno == errno.EACCES and not has_renewed and self._has_new_keys(settings):
                has_renewed = True
                continue
            failures += 1
            is_spent = failures >= _attempts(settings) or time.monotonic() > deadline
            if is_spent or not isinstance(error, PassingError):
                break
            pause = min(FIRST_PAUSE * 2 ** min(failures - 1, 20), LONGEST_PAUSE)
            time.sleep(pause * _jitter.uniform(0.5, 1))
        try:
            raise error from None
        finally:
            error.__context__ = None

    def _has_new_keys(self, refused: CloudSettings) -> bool:
        """Look the keys up afresh, as they may have expired early or been replaced just now."""
        forget_keys()
        with contextlib.suppress(OSError):
            return self.settings() != refused
        return False

    def _explained(self, error: Exception, settings: CloudSettings) -> OSError:
        """Return an `OSError` whose `errno` classifies a client's error, with advice."""
        if isinstance(error, OSError) and error.errno is not None:  # it is one of ours
            if error.errno == errno.EIO:
                return PassingError(errno.EIO, error.strerror)
            return error
        kind, text, words = type(error).__name__, str(error), _message(error, settings)
        where = f"{PREFIXES[self.scheme][0]}* variables"
        if settings.config:
            where += " or the profile"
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
            advice = f"Check the keys in the {where}, and their permissions for this bucket."
            return OSError(errno.EACCES, f"access was denied ({words}). {advice}")
        if "416 Range Not Satisfiable" in text:
            return OSError(errno.ERANGE, words)
        if kind == "InvalidPathError":
            return OSError(errno.EILSEQ, f"{words}. Rename that object, or use another folder.")
        if _BAD_CERTIFICATE.search(text):
            advice = "Name its authority's certificate in SSL_CERT_FILE."
            return OSError(errno.EIO, f"the server's certificate is not trusted. {advice}")
        message = f"{words}. Check the endpoint, region and keys in the {where}."
        if _PASSING.search(text):
            return PassingError(errno.EIO, message)
        return OSError(errno.EIO, message)


def _check_not_forked() -> None:
    if _user_pids - {os.getpid()}:  # obstore's threads are gone, so a request would never end
        raise OSError(
            errno.ECHILD,
            "this process was forked from one that had used object storage, and the storage "
            "client does not work after a fork. Start the process with the 'spawn' method.",
        )
    _user_pids.add(os.getpid())


def _message(error: Exception, settings: CloudSettings) -> str:
    """Return an error's message without secrets.

    Only the status and the server's own code and message are kept where it has those, because the
    rest of a reply may repeat the request with its token.
    """
    text = str(error).partition("\n\nDebug source")[0]
    parts: list[str] = []
    for match in _STATUS.search(text), _SERVERS_WORDS.search(text):
        if match:
            parts += filter(None, match.groups())
    if parts:
        text = ": ".join(parts)
    for name, value in (settings.variables | settings.config).items():
        if _SECRET_NAME.search(name) and len(value) > 3:
            text = text.replace(value, "***")
    return " ".join(_IN_URLS.sub("***", text).split())[:400].rstrip(".: ")


def _attempts(settings: CloudSettings) -> int:
    attempts = settings.variables.get("AWS_MAX_ATTEMPTS", str(DEFAULT_ATTEMPTS))
    if not attempts.isdecimal() or not int(attempts):
        raise OSError(errno.EINVAL, "AWS_MAX_ATTEMPTS must be a number, and at least 1")
    return int(attempts)


@lru_cache(maxsize=16)
def _store(
    scheme: str, name: str, settings: CloudSettings, is_borrowed: bool, attempts: int
) -> Any:
    from obstore import store

    if is_on(settings.variables, "AWS_VIRTUAL_HOSTED_STYLE_REQUEST"):
        _check_endpoint_names(name, settings.endpoint)
    retries = {
        "max_retries": attempts - 1,
        "backoff": {
            "init_backoff": timedelta(seconds=FIRST_PAUSE),
            "max_backoff": timedelta(seconds=LONGEST_PAUSE),
            "base": 4,
        },
        "retry_timeout": timedelta(seconds=RETRY_SECONDS),
    }
    kind: Any = {"s3": store.S3Store, "gs": store.GCSStore, "az": store.AzureStore}[scheme]
    with contextlib.ExitStack() as stack:
        if is_borrowed:
            stack.enter_context(as_environment(scheme, settings.variables))
        return kind(
            name, config=settings.config, client_options=settings.options, retry_config=retries
        )


def _check_endpoint_names(bucket: str, endpoint: str) -> None:
    """Refuse an endpoint for another bucket: in this style, obstore never sends a bucket's name."""
    url = urlsplit(endpoint)
    in_path = url.path.rstrip("/").rpartition("/")[2]
    in_host = not in_path and (url.hostname or "").startswith(f"{bucket}.")
    if endpoint and not in_host and in_path != bucket:
        raise OSError(
            errno.EINVAL,
            "with AWS_VIRTUAL_HOSTED_STYLE_REQUEST the endpoint chooses the bucket, and this one "
            f"does not name {bucket!r}. Set AWS_ENDPOINT_URL to https://{bucket}.SERVER. Or unset "
            "the first variable, and set the second to https://SERVER.",
        )

"""Removes the credentials of URLs from text that is printed or stored."""

import re
from typing import Any
from urllib.parse import quote, unquote

REDACTED = "***"

_SCHEME = r"(?<![a-z0-9+])(?P<scheme>[a-z][a-z0-9+]{0,30})://"
# In running text a URL ends at white space, and before any closing punctuation.
_URL_IN_TEXT = re.compile(_SCHEME + r"(?P<rest>\S*[^\s'\"<>()\[\]{}.,:;])", re.IGNORECASE)
_FULL_URL = re.compile(_SCHEME + r"(?P<rest>.+)", re.IGNORECASE | re.DOTALL)
# A password may contain an unescaped "/" or "@". A colon followed by a port number starts none.
_USER_INFO = re.compile(r"[^/:@\[]*:(?!\d*/)[^?]*(?=@)|[^/?]*(?=@)|[^/:@\[]*:(?!\d*[/?])[^/]*(?=@)")
_SCHEMES_WITH_REVISION = ("git", "github")  # as in github://owner:repository@revision/path
_PUBLIC_PARAMETERS = frozenset(["alt", "dl", "download", "export", "format", "raw", "ref", "revision", "versionid"])
_SECRET_PARAMETER = re.compile("sig|token|key|secret|pass|auth|credential|jwt", re.IGNORECASE)
_MIN_SECRET_LENGTH = 8  # a shorter value could be an ordinary word or number of a message

_known_secrets: dict[str, None] = {}


def redact_url(url: str) -> str:
    """Replace the user info and the query values of `url`. A string that is no URL is returned unchanged."""
    is_embedded = re.search(r"[\s\"]", url.partition("://")[0])  # as in a config value that is prose or JSON
    pattern = _URL_IN_TEXT if is_embedded else _FULL_URL
    return pattern.sub(lambda match: _split_secrets(match)[0], url)


def redact_values(tree: Any) -> Any:
    """Apply `redact_url` to every string in nested dicts and lists, such as a dumped config."""
    if isinstance(tree, dict):
        return {key: redact_values(value) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        return [redact_values(value) for value in tree]
    return redact_url(tree) if isinstance(tree, str) else tree


def redact_text(text: str) -> str:
    """Redact every URL in a message, and every secret of a URL that was passed to `register_secrets`."""
    for secret in sorted((secret for secret in list(_known_secrets) if secret in text), key=len, reverse=True):
        text = text.replace(secret, REDACTED)
    return _URL_IN_TEXT.sub(lambda match: _split_secrets(match)[0], text) if "://" in text else text


def register_secrets(url: str) -> None:
    """Record the secrets of a URL before it is opened, because a library's error may quote them without the URL."""
    match = _FULL_URL.search(url)
    for secret in _split_secrets(match)[1] if match else ():
        if len(secret) >= _MIN_SECRET_LENGTH:
            _known_secrets.update(dict.fromkeys([secret, unquote(secret), quote(secret, safe="")]))


def is_redacted(url: str) -> bool:
    return "://" in url and any(marker in url for marker in (f"//{REDACTED}@", f"={REDACTED}", f"?{REDACTED}"))


def _split_secrets(match: re.Match[str]) -> tuple[str, list[str]]:
    """Return the redacted URL, and those of the removed values that must not appear elsewhere in a message."""
    scheme = match["scheme"].lower()
    is_http = scheme in ("http", "https")
    rest, separator, chained_url = match["rest"].partition("::")
    if "://" not in chained_url:  # fsspec chains URLs, as in zip://train.jsonl::https://host/data.zip
        rest, separator, chained_url = match["rest"], "", ""
    secrets = []
    user_info = _USER_INFO.match(rest)
    # Outside HTTP, a name without a password is a container or an account, as in abfs://container@account.
    if user_info and (is_http or ":" in user_info[0]) and scheme not in _SCHEMES_WITH_REVISION:
        user, _, password = user_info[0].partition(":")
        secrets += [user_info[0], password or user, *password.split("/")]
        rest = REDACTED + rest[user_info.end() :]
    query_start = re.search("[?#]", rest)
    # Without "=", a "#" starts a page's anchor, and outside HTTP a "?" is a glob's wildcard.
    if query_start and ((is_http and "?" in rest) or "=" in rest[query_start.end() :]):
        parameters = []
        for parameter in rest[query_start.end() :].split("&"):
            name, equals, value = parameter.partition("=")
            if not parameter or (name.lower() in _PUBLIC_PARAMETERS and re.fullmatch(r"[\w.-]*", value)):
                parameters.append(parameter)
            elif equals and value.strip("="):
                if _SECRET_PARAMETER.search(name):
                    secrets.append(value)
                parameters.append(f"{name}={REDACTED}")
            else:  # a bare token, which may end in base64 padding
                secrets.append(parameter)
                parameters.append(REDACTED)
        rest = rest[: query_start.end()] + "&".join(parameters)
    if chained_match := _FULL_URL.search(chained_url):
        redacted_url, chained_secrets = _split_secrets(chained_match)
        chained_url = chained_url[: chained_match.start()] + redacted_url
        secrets += chained_secrets
    return f"{match['scheme']}://{rest}{separator}{chained_url}", secrets

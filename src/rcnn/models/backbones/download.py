"""Downloads of pretrained weights into the caches of torch and Hugging Face. A cached file causes no request.

The libraries' own loaders cannot be used as they are: Hugging Face's revalidates a cached file and retries for minutes
without a network, and torch's has no timeout.
"""

import hashlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from http.client import HTTPResponse
from pathlib import Path
from urllib.request import urlopen

import torch

from rcnn.console import create_progress_bar, silence_loggers
from rcnn.errors import RcnnError
from rcnn.storage.files import write_atomically

CONNECT_TIMEOUT_SECONDS = 6.0  # for name resolution, all connection attempts and the response headers together
READ_TIMEOUT_SECONDS = 30.0
CHUNK_BYTES = 2**20
HUB_WEIGHTS_FILES = ("model.safetensors", "pytorch_model.bin")  # in timm's order of preference


def get_url_cache_path(url: str) -> Path:
    """Return the path at which torchvision and timm look for the file of `url`."""
    return Path(torch.hub.get_dir(), "checkpoints", url.rpartition("/")[2])


def find_cached_hub_weights(repository: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    for filename in HUB_WEIGHTS_FILES:
        path = try_to_load_from_cache(repository, filename)
        if isinstance(path, str):  # otherwise None, or a marker for a file that the repository lacks
            return Path(path)
    return None


def download_url_weights(url: str, subject: str, advice: str | None = None) -> Path:
    """Return the cached file of `url`, and download it if it is missing. torchvision's builders then load it offline.

    An `RcnnError` starts with `subject`, such as "model coco-small". It ends with `advice`, which follows "or".
    """
    path = get_url_cache_path(url)
    if path.exists():
        return path
    advice = advice or f"save a copy as {path}"
    with _report_download_error(subject, url, advice):
        response = _call_with_timeout(lambda: urlopen(url, timeout=READ_TIMEOUT_SECONDS))
    with response, write_atomically(path) as temporary_path, _report_download_error(subject, url, advice):
        digest = _save_response(response, temporary_path)
        expected_digest = torch.hub.HASH_REGEX.search(path.name)  # torch's convention is name-<SHA-256 prefix>.pth
        if expected_digest and not digest.startswith(expected_digest[1]):
            raise ValueError("checksum mismatch")
    return path


def download_hub_weights(repository: str, subject: str, advice: str) -> Path:
    """`download_url_weights` for a timm repository on the Hugging Face Hub."""
    from huggingface_hub import constants, get_session, hf_hub_download
    from huggingface_hub.errors import RemoteEntryNotFoundError

    if path := find_cached_hub_weights(repository):
        return path
    source = f"{constants.ENDPOINT}/{repository}"
    # The logger warns about requests without a token.
    with _report_download_error(subject, source, advice), silence_loggers("huggingface_hub"):
        # This requests the root URL, because a caching mirror may fetch a whole file before it sends its headers.
        response = _call_with_timeout(lambda: get_session().head(constants.ENDPOINT, timeout=READ_TIMEOUT_SECONDS))
        if response.is_server_error:
            raise ConnectionError(f"HTTP status {response.status_code}")
        try:
            return Path(hf_hub_download(repository, HUB_WEIGHTS_FILES[0]))
        except RemoteEntryNotFoundError:
            return Path(hf_hub_download(repository, HUB_WEIGHTS_FILES[1]))


def _save_response(response: HTTPResponse, path: Path) -> str:
    """Write the body of `response` to `path`, and return its hexadecimal SHA-256."""
    digest = hashlib.sha256()
    with path.open("wb") as file, create_progress_bar() as progress:
        task = progress.add_task("Downloading weights", total=response.length)
        while chunk := response.read(CHUNK_BYTES):
            file.write(chunk)
            digest.update(chunk)
            progress.advance(task, len(chunk))
    if response.length:  # the unread part of Content-Length
        raise ConnectionError(f"connection closed with {response.length} bytes missing")
    return digest.hexdigest()


def _call_with_timeout[Result](request: Callable[[], Result]) -> Result:
    """Wait at most CONNECT_TIMEOUT_SECONDS. A socket timeout excludes DNS, and restarts for each address of a host."""
    future: Future[Result] = Future()

    def run_request() -> None:
        try:
            future.set_result(request())
        except Exception as error:
            future.set_exception(error)

    thread = threading.Thread(target=run_request, daemon=True)  # an executor's thread would delay the process's exit
    thread.start()
    thread.join(CONNECT_TIMEOUT_SECONDS)
    if not future.done():
        raise TimeoutError(f"no response in {CONNECT_TIMEOUT_SECONDS:g} s")
    return future.result()


@contextmanager
def _report_download_error(subject: str, source: str, advice: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # urllib, httpx and the Hub's transfer library have no common base class
        cause = str(getattr(error, "reason", error)).partition("\n")[0] or type(error).__name__
        raise RcnnError(
            f"{subject}: its weights could not be downloaded from {source} ({cause}). "
            f"Check the connection and run again, or {advice}."
        ) from error

"""Validating the images that records refer to, and storing them under the digest of their bytes."""

import base64
import binascii
import io
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import xxhash

from stepsift.data.readers import hub
from stepsift.data.readers.files import PoolFile
from stepsift.errors import Rejection, TransientError
from stepsift.settings.pool import PoolSettings
from stepsift.utils.storage import atomic_write, compute_file_digest

MAX_IMAGE_BYTES = 48_000_000

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
_BASE64_PREFIXES = ("/9j/", "iVBORw0KGgo", "R0lGOD", "UklGR", "SUkqA", "TU0AK", "Qk")
_DOWNLOAD_TIMEOUT_SECONDS = 30


def get_image_source(reference: Any) -> Any:
    """Return the bytes, path or URL in a record's reference to an image, which may be a nested object."""
    while isinstance(reference, dict):
        if isinstance(data := reference.get("bytes") or reference.get("data"), str):
            return f"data:,{data}"
        reference = data or reference.get("url") or reference.get("path") or reference.get("image_url")
    return reference


def is_embedded(source: str | bytes) -> bool:
    """Return whether `source` is the image's data rather than its location."""
    if isinstance(source, bytes) or source.startswith("data:"):
        return True
    return source.startswith(_BASE64_PREFIXES) and "." not in source


def is_same_image(path: Path, name: str) -> bool:
    """Return whether the file at `path` has the bytes of the stored image called `name`."""
    return path.is_file() and name.startswith(compute_file_digest(path))


class ImageStore:
    """Stores the images that one pool file refers to in `directory`."""

    def __init__(self, directory: Path, pool_file: PoolFile, settings: PoolSettings) -> None:
        self._directory = directory
        self._pool_file = pool_file
        self._settings = settings
        self._roots = [Path(settings.image_root).expanduser()] if settings.image_root else []
        if not hub.is_hub_uri(pool_file.source):
            self._roots.append(pool_file.path.parent)
        self._results: dict[str, str | Rejection] = {}
        self.digests_by_path: dict[str, str | None] = {}
        """The digest of each local path that was tried, or None if there was no file."""

    def store(self, reference: Any) -> str:
        """Store the image of `reference` and return its name. Raise a `Rejection` if it is unusable."""
        source = get_image_source(reference)
        if not isinstance(source, str | bytes):
            raise Rejection("missing_image", "An image is neither a path nor bytes.")
        key = xxhash.xxh3_128_hexdigest(source if isinstance(source, bytes) else source.encode())
        if key not in self._results:
            try:
                data = _decode_image(source) if is_embedded(source) else self._load_image(str(source))
                self._results[key] = self._save_image(data)
            except Rejection as rejection:
                subject = "An embedded image" if is_embedded(source) else repr(source[:200])
                self._results[key] = Rejection(rejection.reason, f"{subject} {rejection.detail}")
        if isinstance(result := self._results[key], Rejection):
            raise Rejection(result.reason, result.detail)
        return result

    def _load_image(self, source: str) -> bytes:
        if source.lower().startswith(("http://", "https://")):
            if not self._settings.fetch_urls:
                raise Rejection("image_url", "is a URL. To download it, set pool.fetch_urls=true.")
            return _download_image(source)
        name = unquote(source.removeprefix("file://")) if source.startswith("file://") else source
        name = name.replace("\\", "/")
        for path in (root / name for root in self._roots):
            self.digests_by_path[str(path)] = None
            with suppress(OSError):
                if path.is_file():
                    self.digests_by_path[str(path)] = compute_file_digest(path)
                    return _read_image(path)
        if hub.is_hub_uri(uri := self._pool_file.source) and (download := hub.download_sibling(uri, name)):
            return _read_image(download)
        raise Rejection(
            "missing_image",
            "is not a readable file. Paths are relative to pool.image_root, or to the file that names them.",
        )

    def _save_image(self, data: bytes) -> str:
        from PIL import Image

        if len(data) > MAX_IMAGE_BYTES:
            raise Rejection("oversized_image", f"has more than {MAX_IMAGE_BYTES:,} bytes.")
        max_pixels = self._settings.max_image_pixels
        try:
            with (
                warnings.catch_warnings(action="ignore"),
                Image.open(io.BytesIO(data), formats=_FORMATS) as image,
            ):
                if image.width * image.height > max_pixels:
                    raise Image.DecompressionBombError
                suffix = "jpg" if image.format in ("JPEG", "MPO") else str(image.format).lower()
                path = self._directory / f"{xxhash.xxh3_128_hexdigest(data)}.{suffix}"
                if is_same_image(path, path.name):
                    return path.name
                image.load()
        except Image.DecompressionBombError:
            raise Rejection(
                "oversized_image", f"has more than {max_pixels:,} pixels (pool.max_image_pixels)."
            ) from None
        except OSError, ValueError, SyntaxError, EOFError:
            raise Rejection("corrupt_image", f"is corrupt, or is none of {', '.join(_FORMATS)}.") from None
        with atomic_write(path) as temporary_path:
            temporary_path.write_bytes(data)
        return path.name


def _read_image(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(MAX_IMAGE_BYTES + 1)


def _decode_image(source: str | bytes) -> bytes:
    try:
        return source if isinstance(source, bytes) else base64.b64decode(source.rpartition(",")[2])
    except binascii.Error, ValueError:
        raise Rejection("corrupt_image", "is not base64.") from None


def _download_image(url: str) -> bytes:
    import httpx

    data = bytearray()
    try:
        with httpx.stream("GET", url, timeout=_DOWNLOAD_TIMEOUT_SECONDS, follow_redirects=True) as response:
            if response.is_server_error or response.status_code == httpx.codes.TOO_MANY_REQUESTS:
                raise TransientError(f"{url} returned HTTP {response.status_code}. Run again later.")
            if not response.is_success:
                raise Rejection("missing_image", f"returned HTTP {response.status_code}.")
            for chunk in response.iter_bytes():
                data += chunk
                if len(data) > MAX_IMAGE_BYTES:
                    break
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise Rejection("missing_image", f"could not be downloaded: {error}.") from None
    return bytes(data)

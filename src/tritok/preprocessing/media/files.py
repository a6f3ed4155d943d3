"""URLs and base64 -> files -> upright RGB images and mono samples. Sizes are checked before decoding."""

import base64
import contextlib
import http.client
import io
import ipaddress
import socket
import ssl
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import SplitResult, quote, unquote_to_bytes, urljoin, urlsplit

import numpy as np

from tritok.contract.media_tensor import Array
from tritok.contract.values import over_limit, refuse
from tritok.errors import RequestError, show
from tritok.preprocessing.media.parts import Source
from tritok.settings import Settings

# Pillow knows many more, and some of those start other programs.
_IMAGE_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
_AUDIO_FORMATS = ("WAV", "WAVEX", "RF64", "FLAC", "MP3", "OGG")
_LEAST_RATE, _MOST_RATE, _MOST_CHANNELS = 1000, 384_000, 8
_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def load(sources: Sequence[Source], settings: Settings) -> None:
    """Replaces each URL or base64 text with its file. They share one request's limits."""
    if len(sources) > settings.max_media_items:
        raise over_limit("The number of media items", len(sources), settings.max_media_items, "--max-media-items")
    room = settings.max_media_bytes
    for source in sources:
        if isinstance(source.value, str):
            source.value = _file(source, room, settings)
        if isinstance(source.value, bytes) and (room := room - len(source.value)) < 0:
            raise too_large(settings.max_media_bytes - room, settings)


def _file(source: Source, room: int, settings: Settings) -> bytes:
    where, text = source.where, source.value.strip()
    start = text[:8].lower()
    if start.startswith(("http://", "https://")):
        if not settings.allowed_media_hosts:
            raise RequestError(
                f"{where} is a URL, and fetching is off. Send a data URL, or serve with --allowed-media-hosts HOST."
            )
        return fetch(where, text, room, settings)
    if start.startswith("data:"):
        header, _, text = text.partition(",")
        data = unquote_to_bytes(text)
        return _from_base64(where, data) if header.lower().endswith(";base64") else data
    if source.bare:
        return _from_base64(where, text.encode())
    raise RequestError(
        f"{where} is {show(text)}, which is neither a data URL nor an http URL. Local files are never read; "
        "send the file's content as data:TYPE;base64,DATA."
    )


def _from_base64(where: str, text: bytes) -> bytes:
    text = text.translate(_URL_SAFE, b" \t\r\n").rstrip(b"=")
    try:
        return base64.b64decode(text + b"=" * (-len(text) % 4), validate=True)
    except ValueError:
        raise RequestError(f"The data of {where} is not valid base64. Encode the whole file again.") from None


def image_of(source: Source, settings: Settings) -> Any:
    """A PIL image as a viewer shows it: turned as its EXIF says, and on white where it is transparent."""
    from PIL import Image, ImageOps

    where, image = source.where, source.value
    what, limit = f"The number of pixels in {where}", settings.max_image_pixels
    if not isinstance(image, (bytes, np.ndarray, Image.Image)):
        refuse(where, image, "an image's URL")
    try:
        if isinstance(image, bytes):
            image = Image.open(io.BytesIO(image), formats=_IMAGE_FORMATS)
        elif isinstance(image, np.ndarray):
            image = Image.fromarray(image)
        if (pixels := image.width * image.height) > limit:
            raise over_limit(what, f"{pixels} ({image.width} x {image.height})", limit, "--max-image-pixels")
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I"):
            # `convert` would clip 16-bit grey to white.
            image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
        if "A" in image.getbands() or "transparency" in image.info:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")
    except RequestError:
        raise
    except Image.DecompressionBombError:
        most = 2 * (Image.MAX_IMAGE_PIXELS or 0)
        raise over_limit(what, f"more than {most}", min(limit, most), "--max-image-pixels") from None
    except Exception:
        raise RequestError(
            f"{where} cannot be decoded as an image. Send a whole PNG, JPEG, WebP, GIF or BMP file."
        ) from None


def samples_of(source: Source, rate: int, heard_seconds: float, settings: Settings) -> Array:
    """Mono float32 at `rate`. The model hears `heard_seconds`, and its processor would drop the rest."""
    import soxr

    where, value = source.where, source.value

    def check(frames: int, given_rate: int, channels: int) -> None:
        if not _LEAST_RATE <= given_rate <= _MOST_RATE or channels > _MOST_CHANNELS:
            raise RequestError(
                f"{where} has {channels} channel(s) at {given_rate} Hz. "
                f"Send at most {_MOST_CHANNELS}, at {_LEAST_RATE} to {_MOST_RATE} Hz."
            )
        what, seconds = f"The length in seconds of {where}", round(frames / given_rate, 3)
        if seconds > settings.max_audio_seconds:
            raise over_limit(what, seconds, f"{settings.max_audio_seconds:g}", "--max-audio-seconds")
        if seconds > heard_seconds:
            raise RequestError(
                f"{what} is {seconds}, over the {heard_seconds:g} that this model hears. Split it into several clips.",
                "limit",
            )

    if isinstance(value, bytes):
        import soundfile

        try:
            with soundfile.SoundFile(io.BytesIO(value)) as file:
                if file.format not in _AUDIO_FORMATS:
                    raise ValueError
                given_rate = file.samplerate
                check(file.frames, given_rate, file.channels)
                samples = file.read(file.frames, dtype="float32", always_2d=True).mean(axis=1)
        except (soundfile.SoundFileError, ValueError):
            raise RequestError(
                f"{where} cannot be decoded as audio. Send a whole WAV, FLAC, MP3 or Ogg file."
            ) from None
    else:
        given = value if isinstance(value, Mapping) else {"array": value}
        samples, given_rate = np.asarray(given.get("array")), given.get("sampling_rate") or rate
        if samples.ndim != 1 or samples.dtype.kind != "f" or not isinstance(given_rate, int):
            refuse(where, value, "a clip as base64 or a URL, or mono samples as floats")
        check(len(samples), given_rate, 1)
    if not len(samples) or not np.isfinite(samples).all():
        raise RequestError(f"{where} has no samples, or some that are not numbers. Send another clip.")
    samples = samples.astype(np.float32)
    return samples if given_rate == rate else np.asarray(soxr.resample(samples, given_rate, rate))


_PORTS = {"http": 80, "https": 443}
_REDIRECTS = (301, 302, 303, 307, 308)
_MOST_REDIRECTS = 3


def too_large(size: object, settings: Settings) -> RequestError:
    return over_limit("The size in bytes of the request's media", size, settings.max_media_bytes, "--max-media-bytes")


def fetch(where: str, url: str, room: int, settings: Settings) -> bytes:
    """The file, if it has at most `room` bytes."""
    deadline = time.monotonic() + settings.max_fetch_seconds
    try:
        for _ in range(_MOST_REDIRECTS + 1):
            with _get(where, urlsplit(url), deadline, settings) as response:
                if response.status not in _REDIRECTS or not (location := response.getheader("Location")):
                    return _body(where, response, room, settings)
            url = urljoin(url, location)
    except (OSError, ValueError, http.client.HTTPException) as error:
        if isinstance(error, TimeoutError) or time.monotonic() >= deadline:
            raise RequestError(
                f"Fetching {where} took over the limit of {settings.max_fetch_seconds:g} seconds. "
                "Send a data URL, or raise --max-fetch-seconds.",
                "limit",
            ) from None
        reason = getattr(error, "strerror", None) or type(error).__name__
        raise RequestError(f"{where} cannot be fetched ({reason}). Check the URL, or send a data URL.") from None
    raise RequestError(f"{where} redirects more than {_MOST_REDIRECTS} times. Give the final URL.", "limit")


def _body(where: str, response: http.client.HTTPResponse, room: int, settings: Settings) -> bytes:
    if response.status != 200:
        raise RequestError(f"{where} cannot be fetched: its server answered {response.status}. Check the URL.")
    if (response.length or 0) > room:
        raise too_large(settings.max_media_bytes - room + (response.length or 0), settings)
    data = response.read(room + 1)
    if len(data) > room:
        raise too_large(f"at least {settings.max_media_bytes + 1}", settings)
    if response.length:
        raise http.client.IncompleteRead(b"")
    return data


@contextlib.contextmanager
def _get(where: str, url: SplitResult, deadline: float, settings: Settings) -> Iterator[http.client.HTTPResponse]:
    if url.scheme not in _PORTS or not url.hostname or "@" in url.netloc:
        raise RequestError(f"{where} leads to a URL that is not plain http or https. Send a data URL.")
    host, port = url.hostname, url.port or _PORTS[url.scheme]
    with contextlib.ExitStack() as stack:
        link = stack.enter_context(_connect(_addresses(where, host, port, settings), port, deadline))
        # A socket's timeout starts again with every byte, so only a watchdog ends a server that trickles.
        watchdog = threading.Timer(_left(deadline), _hang_up, [stack.enter_context(link.dup())])
        watchdog.start()
        stack.callback(watchdog.cancel)
        if url.scheme == "https":
            link = stack.enter_context(ssl.create_default_context().wrap_socket(link, server_hostname=host))
        connection = http.client.HTTPConnection(host, port)
        connection.sock = link
        target = quote((url.path or "/") + (f"?{url.query}" if url.query else ""), safe="%/?:@!$&'()*+,;=[]")
        connection.request("GET", target, headers={"Host": url.netloc, "User-Agent": "tritok", "Accept": "*/*"})
        yield stack.enter_context(connection.getresponse())
        _left(deadline)


def _addresses(where: str, host: str, port: int, settings: Settings) -> list[str]:
    """A host that the operator named may be anywhere. One that only fits a wildcard must be public."""
    entries = {entry.strip().lower() for entry in settings.allowed_media_hosts.split(",")}
    bracketed = f"[{host}]" if ":" in host else host
    forms = (host, bracketed, f"{bracketed}:{port}")
    named = not entries.isdisjoint(forms)
    endings = tuple(entry[1:] for entry in entries if entry == "*" or entry.startswith("*."))
    if not named and not any(form.endswith(endings) for form in forms):
        raise RequestError(
            f"{where} leads to the host {show(host)}, which is not allowed. "
            "Send a data URL, or name the host in --allowed-media-hosts."
        )
    addresses = [str(info[4][0]) for info in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)]
    if not named and not all(map(_is_public, addresses)):
        raise RequestError(
            f"{where} leads to the host {show(host)}, whose address is private, so a wildcard does not allow it. "
            "Name the host itself in --allowed-media-hosts."
        )
    return addresses


def _is_public(text: str) -> bool:
    address = ipaddress.ip_address(text)
    return (getattr(address, "ipv4_mapped", None) or address).is_global


def _connect(addresses: list[str], port: int, deadline: float) -> socket.socket:
    """To an address that was checked: a second look-up could give another."""
    for address in addresses[:-1]:
        with contextlib.suppress(OSError):
            link = socket.create_connection((address, port), _left(deadline) / 2)
            link.settimeout(None)
            return link
    return socket.create_connection((addresses[-1], port), _left(deadline))


def _left(deadline: float) -> float:
    if (seconds := deadline - time.monotonic()) <= 0:
        raise TimeoutError
    return seconds


def _hang_up(link: socket.socket) -> None:
    with contextlib.suppress(OSError):
        link.shutdown(socket.SHUT_RDWR)

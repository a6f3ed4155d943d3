"""URLs and base64 -> files -> upright RGB images and mono samples. Sizes are checked before decoding."""

from __future__ import annotations

import base64
import io
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import unquote_to_bytes

import numpy as np

from tritok.contract.media_tensor import Array
from tritok.contract.values import over_limit, refuse
from tritok.errors import RequestError, show
from tritok.preprocessing.media.fetch import fetch, too_large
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

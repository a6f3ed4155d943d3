"""Generated images and clips, and the parts that carry them."""

import base64
import io

import numpy as np
import soundfile
from PIL import Image


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def tone(seconds, rate=16_000, hertz=440):
    return (0.5 * np.sin(2 * np.pi * hertz * np.arange(int(seconds * rate)) / rate)).astype(np.float32)


def image_file(image, format="PNG", **options):
    image.save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


def audio_file(samples, rate=16_000, format="WAV"):
    soundfile.write(buffer := io.BytesIO(), samples, rate, format=format, subtype="FLOAT" if format == "WAV" else None)
    return buffer.getvalue()


def text(words):
    return {"type": "text", "text": words}


def image_url(url):
    return {"type": "image_url", "image_url": {"url": url}}


def image(picture):
    data = picture if isinstance(picture, bytes) else image_file(picture)
    return image_url("data:image/png;base64," + base64.b64encode(data).decode())


def audio(clip):
    data = clip if isinstance(clip, bytes) else audio_file(clip)
    return {"type": "input_audio", "input_audio": {"data": base64.b64encode(data).decode(), "format": "wav"}}


def part(item):
    """A string, a PIL image or an array of samples, as a client sends it."""
    return text(item) if isinstance(item, str) else audio(item) if isinstance(item, np.ndarray) else image(item)


def asking(*items):
    return [{"role": "user", "content": [part(item) for item in items]}]

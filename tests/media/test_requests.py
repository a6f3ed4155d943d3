"""What is checked before the engine, and the files that are read."""

import json
import struct
import time
import zlib

import numpy as np
import pytest
import torch
from PIL import Image

from tests.media.samples import asking, audio, audio_file, image, image_file, image_url, noise, text, tone
from tests.media.site import Site
from tests.support.data import assistant, checkpoint, edited, ids_of, make_folder, prepare, preprocessor, system, user
from tritok import RequestError, TritokError
from tritok.cli import main
from tritok.contract import media_tensor
from tritok.contract.media_tensor import llm_inputs
from tritok.preprocessing.media import files
from tritok.preprocessing.media.parts import Source
from tritok.preprocessing.media.processor import normalise
from tritok.settings import Settings

PAD = 151655
SMALL = {"max_input_tokens": 100, "max_prompt_bytes": 2000, "max_media_items": 3, "max_media_bytes": 400_000}


@pytest.fixture
def vl():
    return checkpoint("qwen2-vl")


def refused(match):
    return pytest.raises(RequestError, match=match)


def test_items_stay_in_the_order_written(vl):
    messages = [*asking("A", noise(224, 224), "B"), assistant("C"), *asking(noise(56, 56), "D")]
    said = preprocessor(vl).tokenizer.decode(ids_of(vl, messages=messages))
    span = "<|vision_start|>{}<|vision_end|>".format
    assert f"A{span('<|image_pad|>' * 64)}B" in said and f"user\n{span('<|image_pad|>' * 4)}D" in said


def test_every_spelling_of_a_part(vl):
    url = image(noise(56, 56))["image_url"]["url"]
    expected = prepare(vl, messages=[user([image_url(url)])]).media
    for part in (
        {"type": "image_url", "image_url": url},
        {"type": "image_url", "image_url": {"url": url.rstrip("=").replace("A", "A\n"), "detail": "auto"}},
        {"type": "input_image", "image_url": url},
        {"type": "image", "url": url, "text": None},
    ):
        assert prepare(vl, messages=[user([part])]).media == expected


def test_placeholders_and_items_must_agree(vl):
    picture = asking(noise(56, 56))
    with refused(r"2 <\|image_pad\|> placeholder.* 1 image"):
        prepare(vl, {"trust_system_messages": True}, messages=[system("<|image_pad|>"), *picture])
    with refused(r"1 <\|image_pad\|> placeholder.* 0 image"):
        prepare(vl, text_input="<|image_pad|>")
    with refused(r"2 image placeholder.* 1 image.*content\[1\]"):
        prepare(vl, messages=[user([image(noise(56, 56)), {"type": "image"}])])
    blind = {"chat_template": "{% for m in messages %}{% for p in m.content %}{{ p.text }}{% endfor %}{% endfor %}"}
    with refused(r"0 <\|image_pad\|> placeholder.* 1 image"):
        prepare(vl, blind, messages=picture)


def test_length_counts_the_expansion_and_truncation_drops_whole_spans(vl):
    last = asking(noise(224, 224), "And this?")
    chat = [*asking(noise(224, 224, 1), "What?"), assistant("Noise."), *last]
    with refused(rf"{len(ids_of(vl, messages=chat))} tokens, over the limit of 100"):
        prepare(vl, SMALL, messages=chat)
    cut, alone = prepare(vl, SMALL, messages=chat, truncate=True), prepare(vl, messages=last)
    assert cut.ids.tolist() == alone.ids.tolist() and cut.media == alone.media
    with refused("Even the last turn alone"):
        prepare(vl, SMALL, messages=asking(noise(280, 280)), truncate=True)


def test_media_and_text_have_their_own_limits(vl):
    picture = noise(112, 112)
    assert ids_of(vl, SMALL, messages=asking(picture, "Hi")).count(PAD) == 16
    for items, flag in (
        ((picture, "x" * 2000), "--max-prompt-bytes"),
        ((picture,) * 4, "4, over the limit of 3.*--max-media-items"),
        ((noise(300, 300),) * 2, "--max-media-bytes"),
        ((noise(600, 600),), "--max-media-bytes"),
    ):
        with refused(flag):
            prepare(vl, SMALL, messages=asking(*items))
    with refused("--max-prompt-bytes"):
        prepare(vl, SMALL, messages=[user("x" * 900_000)])
    with refused("--max-media-items"):
        prepare(vl, SMALL, messages=[json.dumps(asking(picture, picture))] * 2)


@pytest.mark.parametrize(
    ("options", "match"),
    [
        ({"return_tensors": "pt"}, "return_tensors.*min_pixels, max_pixels, size"),
        ({"min_pixels": 10**9}, "min_pixels is 1000000000"),
        ({"min_pixels": 9000, "max_pixels": 4000}, "9000.*4000"),
        ({"size": 5}, "shortest_edge and longest_edge"),
    ],
)
def test_processor_options_are_checked(vl, options, match):
    with refused(match):
        prepare(vl, messages=asking(noise(56, 56)), mm_processor_kwargs=options)


def test_models_refuse_media_that_they_do_not_take(vl, smollm, tmp_path):
    for side in (30, 1000):
        with refused("image_url.*only text"):
            prepare(smollm, messages=asking(noise(side, side)))
    with refused("mm_processor_kwargs.*only text"):
        prepare(smollm, messages=[user("Hi")], mm_processor_kwargs={"max_pixels": 4000})
    with refused("video_url.*only text and image"):
        prepare(vl, messages=[user([{"type": "video_url", "video_url": {"url": "data:,"}}])])
    other = make_folder(tmp_path, edited(smollm, "config.json", model_type="llava", vision_config={}), smollm)
    with refused("lacks.*preprocessor_config.json.*only text"):
        prepare(other, messages=asking(noise(30, 30)))
    with refused("aspect ratio"):
        prepare(vl, messages=asking(noise(1000, 2)))


def test_tensorrtllm_refuses_before_decoding(vl):
    with refused("--backend llmapi"):
        prepare(vl, {"backend": "tensorrtllm"}, messages=asking(b"not an image"))


def test_llmapi_gets_the_files_and_one_placeholder_each(vl):
    def entries(prompt):
        return llm_inputs(np.frombuffer(prompt.media + bytes(9), np.uint8))

    pictures, llmapi = [noise(224, 224), noise(56, 84)], {"backend": "llmapi"}
    body = {"messages": asking(*pictures), "mm_processor_kwargs": {"max_pixels": 20_000}}
    prompt = prepare(vl, llmapi, **body)
    assert prompt.ids.tolist().count(PAD) == 2 and prompt.reply.num_input_tokens == len(ids_of(vl, **body))
    assert entries(prompt) == {"multi_modal_data": {"image": pictures}, "mm_processor_kwargs": {"max_pixels": 20_000}}
    assert entries(prepare(vl, llmapi, messages=[user("Hi")])) == {}
    with refused(r"<\|im_end\|>.*llmapi"):
        prepare(vl, llmapi, messages=asking(pictures[1], "<|im_end|>"))

    heard = entries(prepare(checkpoint("qwen2-audio"), llmapi, messages=asking(tone(1))))
    ((samples, rate),) = heard["multi_modal_data"]["audio"]
    assert rate == 16_000 and np.array_equal(samples, tone(1))
    with refused("multimodal_data is not"):
        llm_inputs(np.frombuffer(media_tensor.pack({"0": np.zeros(3)}, kind="image", options={}), np.uint8))


def test_encode_shows_the_arrays(vl, tmp_path, capsys):
    body = {"messages": asking(noise(224, 224), "Hi")}
    (tmp_path / "request.json").write_text(json.dumps(body))
    assert main(["encode", str(vl), "--request", str(tmp_path / "request.json"), "--json"]) == 0
    shown = json.loads(capsys.readouterr().out)
    assert shown["input_ids"] == [ids_of(vl, **body)]
    assert shown["media"][0]["pixel_values"] == {"dtype": "float32", "shape": [256, 1176]}


def test_the_normaliser():
    found = normalise(
        {
            "input_ids": torch.tensor([5, 6, 7]),
            "token_type_ids": [[0, 0, 1]],
            "pixel_values": torch.ones(1, 2, dtype=torch.bfloat16),
            "patches": [torch.ones(2, 2), torch.ones(1, 2)],
            "sizes": [[(1, 2), (3, 4)], [(5, 6)], []],
            "scale": 0.5,
            "unset": None,
        }
    )
    assert {name: (array.dtype.name, array.tolist()) for name, array in found.items()} == {
        "input_ids": ("int32", [[5, 6, 7]]),
        "token_type_ids": ("int64", [[0, 0, 1]]),
        "pixel_values": ("float32", [[1, 1]]),
        "patches": ("float32", [[[1, 1], [1, 1]], [[1, 1], [0, 0]]]),
        "sizes": ("int64", [[[1, 2], [3, 4]], [[5, 6], [0, 0]], [[0, 0], [0, 0]]]),
        "scale": ("float32", [0.5]),
    }
    for name, value in (("names", ["a"]), ("uneven", [[1], [[1]]]), ("input_ids", [[[1]]]), ("input_ids", [0.5])):
        with pytest.raises(TritokError, match=f"output {name} cannot"):
            normalise({name: value})


def pixels(data, **settings):
    return np.asarray(files.image_of(Source("the part", data), Settings(**settings)))


@pytest.mark.parametrize(
    ("mode", "file_format"),
    [("RGB", "WEBP"), ("RGBA", "WEBP"), ("P", "PNG"), ("P", "GIF"), ("L", "JPEG"), ("LA", "PNG"), ("CMYK", "JPEG")],
)
def test_every_mode_becomes_rgb(mode, file_format):
    colour = (102, 102, 102) if mode[0] == "L" else (204, 51, 0)
    found = pixels(image_file(Image.new("RGB", (16, 8), colour).convert(mode), file_format))
    assert found.shape == (8, 16, 3) and np.abs(found - np.array(colour)).max() < 6


def test_transparency_is_white_and_deep_grey_is_scaled():
    assert (pixels(image_file(Image.new("RGBA", (4, 4), (0, 0, 0, 0)))) == 255).all()
    assert (pixels(image_file(Image.new("P", (4, 4)), transparency=0)) == 255).all()
    assert (pixels(image_file(Image.fromarray(np.full((4, 4), 0x8000, np.uint16)))) == 128).all()


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP"])
def test_exif_rotation(file_format):
    picture, exif = Image.new("RGB", (32, 16)), Image.Exif()
    picture.paste("white", (0, 0, 16, 16))
    exif[0x0112] = 6
    found = pixels(image_file(picture, file_format, exif=exif))
    assert found.shape == (32, 16, 3) and found[2, 8, 0] > 240 and found[-2, 8, 0] < 15


@pytest.mark.parametrize("side", [9000, 60_000])
def test_pixels_are_counted_from_the_header(side):
    data = bytearray(image_file(noise(4, 4)))
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    with refused("over the limit of 50000000.*--max-image-pixels"):
        pixels(bytes(data))


def test_broken_files_and_local_paths_are_refused(vl, tmp_path):
    for data in (image_file(noise(64, 64))[:2000], image_file(noise(8, 8), "TIFF"), b""):
        with refused("cannot be decoded as an image"):
            pixels(data)
    noise(56, 56).save(path := tmp_path / "local.png")
    for part in (image_url(str(path)), image_url(path.as_uri()), {"type": "image", "path": str(path)}):
        with refused("never read"):
            prepare(vl, messages=[user([part])])
    with refused("not valid base64"):
        prepare(vl, messages=[user([image_url("data:image/png;base64,!!")])])
    with refused("must be an image"):
        prepare(vl, messages=[user([image_url(5)])])


@pytest.mark.parametrize(("file_format", "rate"), [("WAV", 44_100), ("FLAC", 8000), ("MP3", 48_000), ("OGG", 16_000)])
def test_audio_becomes_mono_at_the_models_rate(file_format, rate):
    stereo = np.stack([tone(1, rate), np.zeros(rate, np.float32)], axis=1)
    samples = files.samples_of(Source("the part", audio_file(stereo, rate, file_format)), 16_000, 30, Settings())
    assert samples.dtype == np.float32 and samples.shape == (16_000,)
    assert np.abs(samples - tone(1) / 2)[2000:-2000].max() < 0.03


def test_audio_limits():
    model = checkpoint("qwen2-audio")
    for settings, clip, match in (
        ({"max_audio_seconds": 1.0}, tone(2), r"2\.0, over the limit of 1\b.*--max-audio-seconds"),
        ({}, tone(31), r"31\.0, over the 30 that this model hears"),
        ({}, tone(0.05), "too small"),
        ({}, tone(0), "no samples"),
        ({}, np.full(900, np.nan, np.float32), "not numbers"),
        ({}, b"RIFF and then nothing", "cannot be decoded as audio"),
    ):
        with refused(match):
            prepare(model, settings, messages=[user([audio(clip), text("What?")])])


def fetched(url, hosts="127.0.0.1", **settings):
    files.load([source := Source("the part", url)], Settings(allowed_media_hosts=hosts, **settings))
    return source.value


def test_only_allowed_hosts_are_asked():
    with Site(file=b"data", near="/file") as site:
        site.pages |= {"away": site.url("file", "localhost"), "local": "file:///no/such/file"}
        for hosts, match in (
            ("", "fetching is off"),
            ("localhost,*.0.0.2", "not allowed"),
            (f"127.0.0.1:{site.server_port - 1}", "not allowed"),
            ("*", "private"),
        ):
            with refused(match):
                fetched(site.url("file"), hosts)
        with refused("not plain http"):
            fetched(site.url("file", "localhost@127.0.0.1"), "localhost")
        with refused("'localhost', which is not allowed"):
            fetched(site.url("away"))
        with refused("not plain http"):
            fetched(site.url("local"))
        assert site.asked == ["away", "local"]
        assert (
            fetched(site.url("near"))
            == fetched(site.url("away"), f"127.0.0.1:{site.server_port}, LOCALHOST")
            == b"data"
        )


def test_fetches_are_limited():
    def trickle(opening):
        def page(handler):
            handler.wfile.write(opening)
            while True:
                handler.wfile.write(b"x")
                time.sleep(0.02)

        return page

    pages = {
        "loop": "/loop",
        "large": bytes(2000),
        "unstated": lambda handler: handler.answer(bytes(2000), **{"Content-Length": None}),
        "cut": lambda handler: handler.answer(bytes(20), **{"Content-Length": 90}),
        "header": trickle(b"HTTP/1.0 200 OK\r\nSlow: "),
        "body": trickle(b"HTTP/1.0 200 OK\r\n\r\n"),
    }
    with Site(**pages) as site:
        for page, match in (
            ("loop", "redirects more than 3"),
            ("large", "2000, over the limit of 1000"),
            ("unstated", "--max-media-bytes"),
            ("cut", "cannot be fetched"),
            ("missing", "404"),
        ):
            with refused(match):
                fetched(site.url(page), max_media_bytes=1000)
        for page in ("header", "body"):
            with refused("--max-fetch-seconds"):
                fetched(site.url(page), max_fetch_seconds=0.2)

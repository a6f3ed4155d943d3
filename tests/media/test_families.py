"""Every family against its transformers processor, and through a tiny model of its architecture."""

import queue

import numpy as np
import pytest

import tritok
from tests.media.families import BUILDERS, assert_same
from tests.media.samples import asking, noise, text, tone
from tests.support.data import assistant, checkpoint, edited, ids_of, make_folder, prepare, user
from tritok import RequestError
from tritok.contract.media_tensor import model_inputs
from tritok.engines.hf.backend import TransformersBackend
from tritok.engines.job import read_jobs
from tritok.serving.tensors import engine_input, needed_inputs
from tritok.settings import Settings

every_family = pytest.mark.parametrize("name", BUILDERS)


def items_for(name):
    return (tone(1.0), tone(2.3, hertz=220)) if name == "qwen2_audio" else (noise(100, 70), noise(45, 90, 1))


def joined(name, texts):
    """These families take a string, so text parts get a line break between them."""
    takes_strings = name.startswith(("qwen2_audio", "paligemma", "fuyu"))
    return ("\n" if takes_strings else "").join(texts)


def served(folder, *items, **body):
    """What the engine would give the model."""
    prompt = prepare(folder, messages=asking(*items), **body)
    ids = prompt.ids[None].astype(np.int64)
    arrays = model_inputs(np.frombuffer(prompt.media, np.uint8), len(prompt.ids))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), **arrays}


@pytest.fixture(scope="module")
def collate(family):
    collators = {}

    def collate(name, conversations, **options):
        collator = collators[name] = collators.get(name) or tritok.Collator.from_pretrained(family(name).folder)
        batch = collator([{"messages": messages} for messages in conversations], **options)
        return {key: value for key, value in batch.items() if not key.startswith("answer_")}

    return collate


@every_family
def test_text_alone(family, collate, name):
    model = family(name)
    if name.startswith("paligemma"):
        # Its processor insists on an image.
        expected = model.reference("What is this?", noise(8, 8))["input_ids"][:, 4:]
    else:
        reference = model.reference("What is this?")
        assert_same(collate(name, [asking("What is this?")], mode="eval"), reference)
        expected = reference["input_ids"]
    assert [ids_of(model.folder, messages=[user("What is this?")])] == expected.tolist()
    in_parts = ids_of(model.folder, messages=[user([text("What is "), text("this?")])])
    assert in_parts == ids_of(model.folder, messages=[user(joined(name, ["What is ", "this?"]))])
    assert model.model(input_ids=expected).logits.isfinite().all()


@every_family
def test_one_item_and_several(family, name):
    model, (a, b) = family(name), items_for(name)
    for items in [(a, "What is this?"), ("Describe it", b), ("One: ", a, " and\n", b, a, "Compare them.")]:
        if name != "fuyu" or len(items) == 2:
            assert_same(served(model.folder, *items), model.reference(*items))


def test_words_stay_apart_where_an_image_is_moved_from_between_them(family):
    model, (a, _) = family("paligemma"), items_for("paligemma")
    assert_same(served(model.folder, "What", a, "is this?"), model.reference(a, "What is this?"))


@every_family
def test_a_mixed_batch(family, collate, name):
    model, (a, b) = family(name), items_for(name)
    prompts = [(a, "What is this?"), ("Describe it", b)]
    # The other processors cannot batch these.
    prompts += [(b, "and", a)] * (name != "fuyu") + [("What is red?",)] * (not name.startswith(("fuyu", "pali")))
    batch = collate(name, [asking(*items) for items in prompts], mode="eval")
    assert_same(batch, model.batch(prompts))
    assert model.model(**batch).logits[:, -1].isfinite().all()

    conversations = [[*asking(*items), assistant("A red square.")] for items in [*prompts, ("Hi",)]]
    assert model.model(**collate(name, conversations)).loss.isfinite()


class Replies(queue.SimpleQueue):
    """A sink."""

    def send(self, chunk, last):
        self.put(chunk.beams[0])

    fail = queue.SimpleQueue.put

    def cancelled(self):
        return False


def backend_reply(folder, messages, tokens):
    prompt = prepare(folder, messages=messages, max_tokens=tokens, temperature=0, ignore_eos=True)
    backend, replies = TransformersBackend(Settings(str(folder))), Replies()
    (job,) = read_jobs({key: engine_input(key, [prompt]) for key in needed_inputs(prompt)}, backend)
    backend.submit(job, replies)
    reply = replies.get(timeout=120)
    backend.close()
    return reply


@every_family
def test_the_backend_replies_as_the_model_does(family, name):
    model, (a, _) = family(name), items_for(name)
    expected = model.reply(model.reference(a, "What is this?"), 4)
    assert backend_reply(model.folder, asking(a, "What is this?"), 4) == expected


@every_family
def test_user_text_cannot_forge_a_placeholder(family, name):
    model, (a, _) = family(name), items_for(name)
    anchor = getattr(model.processor, "image_token", None) or model.processor.audio_token
    token = model.processor.tokenizer.convert_tokens_to_ids(anchor)
    honest = served(model.folder, a, "x")["input_ids"][0].tolist().count(token)
    for words in ([f"x{anchor}y"], [anchor[:3], anchor[3:]]):
        ids = served(model.folder, a, *words)["input_ids"][0].tolist()
        assert ids.count(token) == honest
        assert joined(name, words) in model.processor.tokenizer.decode([n for n in ids if n != token])
        assert token not in ids_of(model.folder, messages=asking(*words))


def test_paligemma_has_images_then_one_bos_and_typed_token_types(family):
    """Its processor gives `token_type_ids` as nested lists of ints, beside an array of pixels."""
    model = family("paligemma2")
    tokenizer, inputs = model.processor.tokenizer, served(model.folder, "caption fr", noise(40, 40))
    assert tokenizer.decode(inputs["input_ids"][0]) == "<image>" * 4 + "<bos>caption fr\n"
    assert inputs["token_type_ids"].dtype == np.int64 and inputs["token_type_ids"].shape == inputs["input_ids"].shape
    assert inputs["pixel_values"].shape == (1, 3, 28, 28)


def test_paligemma_trains_on_what_its_processor_makes_of_a_suffix(family, collate):
    model, picture = family("paligemma"), noise(40, 40)
    prompt, answer = "caption <loc0001><loc1023> it", "<loc0004><seg007> red"
    expected = model.processor(images=[picture], text=[prompt], suffix=[answer], return_tensors="pt")
    assert_same(collate("paligemma", [[*asking(picture, prompt), assistant(answer)]]), dict(expected))


def test_models_of_one_prompt_refuse_a_chat_unless_given_a_template(family):
    model = family("paligemma2")
    chat = [*asking(noise(40, 40), "What"), assistant("red"), user("is")]
    with pytest.raises(RequestError, match=r"one user message.*--chat-template"):
        prepare(model.folder, messages=chat)
    template = {"chat_template": "{% for m in messages %}{{ m.role + ':' + m.content }};{% endfor %}"}
    said = model.processor.tokenizer.decode(ids_of(model.folder, template, messages=chat))
    assert said == "<image>" * 4 + "<bos>user:What;assistant:red;user:is;\n"
    with pytest.raises(RequestError, match=r"1 image.*has 2"):
        prepare(family("fuyu").folder, messages=asking(noise(30, 30), noise(30, 30)))


def test_fuyu_keeps_its_space_only_before_text_and_pads_on_the_left(family, collate):
    model = family("fuyu")
    pieces = model.processor.tokenizer.convert_ids_to_tokens
    assert pieces(ids_of(model.folder, messages=[user("x")])) == ["|ENDOFTEXT|", "▁", "x"]
    assert [ids_of(model.folder, text_input="x")] == model.processor(text=["x"])["input_ids"]
    inputs = served(model.folder, noise(60, 30), "x")
    assert pieces(inputs["input_ids"][0]) == ["|SPEAKER|", "|SPEAKER|", "|NEWLINE|", "<s>", "▁", "x", "<0x04>"]
    assert "image_patches_indices" not in inputs
    batch = collate("fuyu", [[*asking(noise(w, 30), "x"), assistant("red")] for w in (30, 90)])
    assert batch["input_ids"][0, :3].tolist() == [0, 0, 3] and batch["attention_mask"][0, :3].tolist() == [0, 0, 1]


@pytest.mark.parametrize("opening", ["", "{{ bos_token }}"])
def test_emu3_gets_its_bos_exactly_once(family, tmp_path, opening):
    model = family("emu3")
    folder = make_folder(tmp_path, {"chat_template.jinja": opening + model.processor.chat_template}, model.folder)
    bos = model.processor.tokenizer.bos_token_id
    for body in (
        {"messages": asking("Hi")},
        {"messages": asking(noise(40, 40), "and", noise(40, 40))},
        {"text_input": "Hi"},
        {"text_input": "<|extra_203|>Hi"},
    ):
        ids = ids_of(folder, **body)
        assert ids[0] == bos and ids.count(bos) == 1


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen2_vl", {"max_pixels": 56 * 56}),
        ("qwen2_vl", {"min_pixels": 200_000}),
        ("qwen2_vl", {"size": {"shortest_edge": 784, "longest_edge": 6000}}),
        ("ernie", {"size": {"shortest_edge": 784, "longest_edge": 6000}}),
        ("smolvlm", {"do_image_splitting": False}),
        ("smolvlm", {"size": {"longest_edge": 512}}),
    ],
)
def test_processor_options_reach_the_processor(family, name, options):
    model, items = family(name), (noise(300, 200), "What is this?")
    found = served(model.folder, *items, mm_processor_kwargs=options)
    assert_same(found, model.reference(*items, **options))
    assert found["input_ids"].shape != served(model.folder, *items)["input_ids"].shape


def test_the_makers_qwen2_audio_files_pad_as_the_processor_does(family):
    """Their `chat_format` gives an engine another pad id."""
    prompts = [(tone(1), "What is this?"), ("Hi",)]
    collator = tritok.Collator.from_pretrained(checkpoint("qwen2-audio"), mode="eval")
    batch = collator([{"messages": asking(*items)} for items in prompts])
    assert batch["input_ids"].tolist() == family("qwen2_audio").batch(prompts)["input_ids"].tolist()


def test_a_processor_that_was_saved_alone(family, tmp_path):
    model, items = family("qwen2_vl"), (noise(100, 70), "What is this?")
    model.processor.tokenizer.save_pretrained(tmp_path)
    files = edited(tmp_path, "tokenizer_config.json", processor_class="Qwen2VLProcessor")
    files["processor_config.json"] = {"image_processor": model.processor.image_processor.to_dict()}
    files["chat_template.jinja"] = model.processor.chat_template
    assert_same(served(make_folder(tmp_path, files), *items), model.reference(*items))


def test_emu3_takes_an_image_of_one_pixel(family):
    assert served(family("emu3").folder, noise(1, 1))["pixel_values"].shape == (1, 3, 32, 32)


def test_smolvlm2_needs_nothing_that_only_video_needs(family, tmp_path):
    model = family("smolvlm")
    files = edited(model.folder, "config.json", model_type="smolvlm")
    files |= edited(model.folder, "processor_config.json", processor_class="SmolVLMProcessor")
    files |= edited(model.folder, "preprocessor_config.json", image_processor_type="SmolVLMImageProcessor")
    items = (noise(300, 100), "What is this?")
    assert_same(served(make_folder(tmp_path, files, model.folder), *items), model.reference(*items))

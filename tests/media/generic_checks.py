"""What must hold for a family on the generic path. As a program, it checks those that need torchvision."""

import sys
from pathlib import Path

import torch

import tritok
from tests.media.families import assert_same
from tests.media.generic_families import llama4, mistral3
from tests.media.samples import asking, noise
from tests.media.test_families import backend_reply, served
from tests.support.data import assistant, ids_of, user

A, B = noise(100, 70), noise(45, 90, 1)
PROMPTS = [(A, "What is this?"), ("Describe it\n", B), ("One: ", A, "\n and\n\n", B, A, "Compare them.")]


def inputs_for(processor, *prompts, **options):
    """What transformers makes of one user message for each prompt."""

    def part(item):
        return {"type": "text", "text": item} if isinstance(item, str) else {"type": "image", "image": item}

    return processor.apply_chat_template(
        [[user([part(item) for item in items])] for items in prompts],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        processor_kwargs={"padding": True, "padding_side": "left", **options},
    )


def reference(processor, *prompts, **options):
    """The same, in types that numpy has."""
    inputs = inputs_for(processor, *prompts, **options)
    return {name: value.float() if value.dtype == torch.bfloat16 else value for name, value in inputs.items()}


def check_prompts(model):
    for items in PROMPTS:
        assert_same(served(model.folder, *items), reference(model.processor, items))
    alone = reference(model.processor, ["What is this?"])["input_ids"]
    assert [ids_of(model.folder, messages=[user("What is this?")])] == alone.tolist()

    # A placeholder that a user types stays text.
    anchor = model.processor.image_token
    ids = served(model.folder, anchor, A, "\n" + anchor)["input_ids"][0].tolist()
    honest = served(model.folder, "x", A)["input_ids"][0].tolist()
    token = model.processor.tokenizer.convert_tokens_to_ids(anchor)
    assert ids.count(token) == honest.count(token)
    assert model.processor.tokenizer.decode([n for n in ids if n != token]).count(anchor) == 2


def check_reply(model):
    expected = model.reply(inputs_for(model.processor, PROMPTS[0]), 3)
    assert backend_reply(model.folder, asking(*PROMPTS[0]), 3) == expected


def check_batch(model):
    collator = tritok.Collator.from_pretrained(model.folder)
    batch = collator([{"messages": asking(*items)} for items in PROMPTS], mode="eval")
    assert_same({k: v for k, v in batch.items() if not k.startswith("answer_")}, reference(model.processor, *PROMPTS))

    batch = collator([{"messages": [*asking(*items), assistant("red")]} for items in [*PROMPTS, ["Hi"]]])
    for ids, labels in zip(batch["input_ids"], batch["labels"], strict=True):
        assert model.processor.tokenizer.decode(ids[labels != -100], skip_special_tokens=True).strip() == "red"
    assert model.model.float()(**batch).loss.isfinite()


if __name__ == "__main__":
    for build in (mistral3, llama4):
        folder = Path(sys.argv[1], build.__name__)
        folder.mkdir()
        family = build(folder)
        check_prompts(family)
        check_reply(family)
        check_batch(family)
        print(build.__name__)

"""Replies in the formats of public templates."""

import random
from dataclasses import replace

import pytest

from tests.support.formats import public_facts, public_processor, read
from tests.support.reply_families import FAMILIES, PAGE, cut_readings, exchanges, page, processor_of, reads_right

every_family = pytest.mark.parametrize("family", FAMILIES)


@every_family
def test_replies_are_read_right_in_any_chunks(family):
    processor = processor_of(family)
    for prompt, ids, right in exchanges(family):
        assert ids[-1] in prompt.stop_ids and not set(ids[:-1]) & set(prompt.stop_ids)
        assert reads_right(processor, prompt, ids, right)
        whole = read(processor, prompt, ids)
        for step in (1, 2, 3, 11):
            assert read(processor, prompt, ids, step) == whole


@every_family
def test_a_reply_cut_anywhere_has_no_invented_call(family):
    processor = processor_of(family)
    for prompt, ids, (_, _, calls) in exchanges(family):
        # The longest replies differ from the others only in their values.
        for found in cut_readings(processor, prompt, ids, step=1 if len(calls) > 1 else 7):
            assert found == calls[: len(found)]


@every_family
def test_chunking_never_matters_for_a_jumbled_reply(family):
    processor, chance = processor_of(family), random.Random(family)
    replies = list(exchanges(family))
    for _ in range(12):
        prompt, ids, _ = chance.choice(replies)
        other = chance.choice(replies)[1][:-1]
        for _ in range(chance.randint(1, 3)):
            at, start = chance.randrange(len(ids)), chance.randrange(len(other))
            ids = (
                ids[:at]
                + other[start : start + chance.randint(0, 30)]
                + ids[min(at + chance.randint(0, 12), len(ids) - 1) :]
            )
        prompt = replace(prompt, reply=replace(prompt.reply, max_tokens=chance.randint(1, 2 * len(ids))))
        assert read(processor, prompt, ids) == read(processor, prompt, ids, 1) == read(processor, prompt, ids, 5), ids


def test_the_table_in_the_docs_is_up_to_date():
    assert PAGE.read_text(encoding="utf-8") == page(), "Run: python -m tests.support.reply_families"


@pytest.mark.parametrize("name", ["thinkingmachines-Inkling", "Kimi-K3", "Cohere2MoE"])
def test_a_token_that_closes_only_a_part_of_the_turn_is_no_stop(name):
    checkpoint = public_processor(name).preprocessor.checkpoint
    facts = public_facts(name)
    stops = {checkpoint.tokenizer.decode([stop]) for stop in checkpoint.stop_ids}
    assert stops == {facts["turn_end"], facts["eos_token"], *facts["generation_eos"]}

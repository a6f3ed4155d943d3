"""No guide may harm TensorRT-LLM. xgrammar itself is the judge here."""

import json
import os
import random

import pytest
import xgrammar

from tests.support import nvidia
from tests.support.data import ids_of, make_folder, prepare, preprocessor, user
from tests.support.server import tritok
from tests.support.tensorrt_llm import SLOW, TEXT, WithDouble
from tritok import RequestError
from tritok.cli import main

LLMAPI = {"backend": "llmapi", "runtime_version": "1.2.1"}
COMPILE = {
    "regex": xgrammar.Grammar.from_regex,
    "json_schema": xgrammar.Grammar.from_json_schema,
    "ebnf_grammar": xgrammar.Grammar.from_ebnf,
}
BAD_PATTERNS = (r"\p{L}+", r"\bword", "(?i)yes", "(?P<n>a)", "a(?=b)b", "(?<!a)b", r"(a)\1", "a{,3}")
BAD_SCHEMAS = (
    {"enum": []},
    {"type": "integer", "minimum": 0.5},
    {"type": "integer", "maximum": 1e30},
    {"type": "object", "properties": {"a": False}},
    {"type": "array", "items": {"type": "string", "pattern": r"\p{L}"}},
)
BAD_GRAMMARS = ('root ::= "a', "root ::= other", 'start ::= "a"', 'root ::= ("a"', 'root: "a"')
BAD = [
    *(("regex", pattern) for pattern in BAD_PATTERNS),
    *(("json_schema", json.dumps(schema)) for schema in BAD_SCHEMAS),
    *(("ebnf_grammar", grammar) for grammar in BAD_GRAMMARS),
]


def guide(kind, text):
    return {"guided_decoding_guide_type": kind, "guided_decoding_guide": text}


def compiles(kind, text):
    try:
        COMPILE[kind](text)
    except RuntimeError:
        return False
    return True


@pytest.mark.parametrize(("kind", "text"), BAD)
def test_a_guide_on_which_xgrammar_throws_is_refused(byte_model, kind, text):
    assert not compiles(kind, text)
    with pytest.raises(RequestError, match="guided_decoding_guide"):
        prepare(byte_model, LLMAPI, text_input="a", **guide(kind, text))


def test_a_forced_call_takes_the_same_way(byte_model):
    schema = {"type": "object", "properties": {"name": {"type": "string", "pattern": r"\p{Lu}"}}}
    tools = [{"type": "function", "function": {"name": "greet", "parameters": schema}}]
    settings = LLMAPI | {"tool_parser": "hermes"}
    with pytest.raises(RequestError, match="tools"):
        prepare(byte_model, settings, messages=[user("Hi")], tools=tools, tool_choice="required")


def random_pattern(draw, depth=0):
    atoms = ("a", "é", "字", ".", r"\d", r"\w", r"\.", "[a-f]", "[^x]", r"[\s-]", r"\u00e9", r"\x41", "^", "$", "")
    odd = (r"\p{L}", r"\b", "(?i)", "(?=a)", r"\1", "[]a]", r"\A", r"\Z", "(?#c)", r"\N{DASH}", "[^\\s\\S]", "{")
    counts = ("", "", "", "*", "+", "?", "{2}", "{1,3}", "{2,}", "*?", "{,2}", "{0}")
    pieces = []
    for _ in range(draw.randint(1, 3)):
        piece = draw.choice(odd if draw.random() < 0.1 else atoms)
        if depth < 2 and draw.random() < 0.25:
            piece = f"({draw.choice(['', '?:'])}{random_pattern(draw, depth + 1)}|{random_pattern(draw, depth + 1)})"
        pieces.append(piece + draw.choice(counts))
    return "".join(pieces)


def random_schema(draw, depth=0):
    def part():
        return random_schema(draw, depth + 1)

    def bounds(*names):
        return {name: draw.choice([0, 1, 3, 3, 10, 0.5, -2, 1e30]) for name in names if draw.random() < 0.4}

    makers = [
        lambda: draw.choice([True, False, {}, {"type": "null"}, {"type": ["string", "null"]}, {"$ref": "#"}]),
        lambda: {"type": draw.choice(["integer", "number"]), **bounds("minimum", "maximum", "exclusiveMinimum")},
        lambda: {"type": "string", **bounds("minLength", "maxLength")},
        lambda: {"type": "string", "pattern": random_pattern(draw)},
        lambda: {"type": "string", "format": draw.choice(["date", "email", "uuid", "colour"])},
        lambda: {"enum": draw.sample(["a", 'b"', "\n", 1, None, [1], "字"], draw.randint(0, 3))},
    ]
    if depth < 2:
        makers += [
            lambda: {"type": "array", "items": part(), **bounds("minItems", "maxItems")},
            lambda: {"type": "array", "prefixItems": [part()], "items": False},
            lambda: {"type": "object", "properties": {"a": part(), 'b "c': part()}, "required": ["a"]},
            lambda: {"type": "object", "additionalProperties": part(), **bounds("minProperties", "maxProperties")},
            lambda: {draw.choice(["anyOf", "oneOf", "allOf"]): [part(), part()]},
        ]
    return draw.choice(makers)()


def test_every_guide_that_preprocessing_lets_through_compiles(byte_model):
    draw = random.Random(11)
    guides = [("regex", random_pattern(draw)) for _ in range(100)]
    guides += [("json_schema", json.dumps(random_schema(draw))) for _ in range(100)]
    passed = 0
    for kind, text in guides:
        try:
            options = prepare(byte_model, LLMAPI, text_input="a", **guide(kind, text)).options
        except RequestError:
            continue
        passed += 1
        assert compiles(options["guided_decoding_guide_type"], options["guided_decoding_guide"]), text
    assert 80 < passed < 180


def test_a_guide_that_takes_too_long_is_refused_and_the_next_is_checked(byte_model):
    settings = LLMAPI | {"max_guide_seconds": 0.5}
    with pytest.raises(RequestError, match="--max-guide-seconds"):
        prepare(byte_model, settings, text_input="a", **guide("regex", "([a-z]{1,999} ){1,999}"))
    assert prepare(byte_model, settings, text_input="a", **guide("regex", "a+"))


@pytest.mark.parametrize("rival", [{"ignore_eos": True}, {"min_tokens": 2}, {"bad_words": ["b"]}])
def test_what_can_leave_a_guide_no_token_is_refused_beside_it(mistral, rival):
    with pytest.raises(RequestError, match=f"{next(iter(rival))} cannot be used with a guide"):
        prepare(mistral, LLMAPI, text_input="a", **guide("regex", "a+"), **rival)


def test_min_tokens_is_refused_beside_a_guide_that_could_end_in_a_stop_id_that_the_engine_lacks(mistral):
    with pytest.raises(RequestError, match="min_tokens cannot be used with a guide"):
        prepare(mistral, {"backend": "tensorrtllm"}, text_input="a", min_tokens=2, end_id=[9], **guide("regex", "a+"))


def test_on_an_engine_a_running_request_outlives_its_neighbours_guides(rig):
    server = rig.ours("1.2.1")
    running = server.events(text_input=TEXT, seed=SLOW)
    next(running)
    assert "Unicode" in server.refusal(text_input=TEXT, **guide("regex", r"\p{L}+"))
    assert "ignore_eos" in server.refusal(text_input=TEXT, ignore_eos=True, **guide("regex", "a+"))
    assert "beam_width" in server.refusal(text_input=TEXT, beam_width=2, **guide("regex", "a+"))
    assert server.generate(text_input=TEXT, **guide("regex", "a+"))["finish_reason"] == "stop"
    assert server.metric("nv_trt_llm_request_metrics", request_type="active") >= 1
    # Only the workers have torch.
    for model in ("ensemble", "preprocessing"):
        assert not any("libtorch" in area.path for area in server.stub(model).memory_maps())


def test_on_llm_1_1_the_executor_outlives_them(tmp_path, mistral):
    with WithDouble(tmp_path, mistral, "max_seq_len: 64", release="1.1.0") as server:
        assert "xgrammar says" in server.refusal(text_input=TEXT, **guide("regex", r"\bword"))
        assert "min_tokens" in server.refusal(text_input=TEXT, min_tokens=3, **guide("regex", "a"))
        assert server.generate(text_input=TEXT)["finish_reason"] == "stop"


def test_without_xgrammar_no_guide_reaches_the_engine(byte_model, tmp_path):
    environment = os.environ | {"PYTHONPATH": str(make_folder(tmp_path, {"xgrammar.py": "import missing"}))}
    body = json.dumps({"text_input": "a", **guide("regex", "a+")})
    done = tritok("encode", byte_model, "--backend", "llmapi", "--request", "-", input=body, env=environment)
    assert done.returncode == 1 and "xgrammar does not load" in done.stderr


def test_encode_checks_a_guide_as_the_server_would(byte_model):
    body = json.dumps({"text_input": "a", **guide("regex", "a(?=b)b")})
    done = tritok("encode", byte_model, "--backend", "llmapi", "--request", "-", input=body)
    assert done.returncode == 1 and "xgrammar says" in done.stderr


@pytest.mark.parametrize("vocabulary", ["mistral", "qwen_chat"])
def test_xgrammar_reads_the_vocabulary_file(request, tmp_path, vocabulary):
    """The C++ backend makes its `TokenizerInfo` from the file's three keys, in this way."""
    model = request.getfixturevalue(vocabulary)
    size = preprocessor(model).tokenizer.size + 64
    engine = nvidia.make_engine(tmp_path / "engine", model={"vocab_size": size})
    assert main(["init", str(model), "--engine", str(engine), "-o", str(tmp_path / "models")]) == 0
    parameters = nvidia.parameters_of(nvidia.read_config(tmp_path / "models", "tensorrt_llm"))
    with open(parameters["xgrammar_tokenizer_info_path"]) as file:
        written = json.load(file)
    found = xgrammar.TokenizerInfo._detect_metadata_from_hf(written["tokenizer_str"])
    info = xgrammar.TokenizerInfo(
        written["encoded_vocab"], vocab_size=size, stop_token_ids=written["stop_token_ids"], **found
    )
    grammar = xgrammar.GrammarCompiler(info).compile_regex(" ?Café 字🦩\n<[|/a-z_]+>")

    def accepted(ids):
        matcher = xgrammar.GrammarMatcher(grammar)
        return all(matcher.accept_token(token) for token in ids)

    start = ids_of(model, text_input="Café 字🦩\n", add_special_tokens=False)
    whole = ids_of(model, text_input="Café 字🦩\n<b>", add_special_tokens=False)
    end = written["stop_token_ids"][0]
    assert accepted([*whole, end])
    # A control token is not its own spelling.
    assert not accepted([*start, end]) and not accepted(ids_of(model, text_input="Cafe", add_special_tokens=False))

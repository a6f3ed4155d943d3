"""Chat templates, and messages as clients send them."""

import json

import pytest

from tests.support.data import (
    assistant,
    checkpoint,
    edited,
    ids_of,
    make_folder,
    prepare,
    preprocessor,
    shared,
    system,
    user,
)
from tritok import CheckpointError, RequestError
from tritok.checkpoint.template.chat_template import ChatTemplate
from tritok.preprocessing.chat.messages import read_conversation
from tritok.preprocessing.chat.render import TemplateChat

PARAMETERS = {"type": "object", "properties": {"port": {"type": "string", "description": "A <port>"}}}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "Høyde", "parameters": PARAMETERS}}]
FOLDERS = ("chat_templates", "checkpoints", "configs_only")
TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}


def round_trip(arguments, content=None):
    call = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "tide", "arguments": arguments}}
    result = {"role": "tool", "tool_call_id": "a1b2c3d4e", "content": "1.8 m"}
    return [user("Tide?"), {"role": "assistant", "content": content, "tool_calls": [call]}, result]


CONVERSATIONS = [
    ([user(" Hi \n")], None),
    ([system("Be brief."), user("Hi"), assistant("<think>\nhm\n</think>\n\nYes?"), user("你好 🦩")], None),
    ([user("One"), assistant("Two"), user([{"type": "text", "text": "Three"}])], None),
    ([system("Be brief."), user("Tide?")], TOOLS),
    (round_trip({"port": "Tromsø"}, ""), TOOLS),
    (round_trip('{"port": "Tromsø"}', "Looking."), TOOLS),
]


def all_templates():
    root = shared("chat_templates").parent
    files = [path for folder in FOLDERS for path in root.glob(f"{folder}/**/*.jinja")]
    found = {str(path.relative_to(root)): path.read_text() for path in files}
    for path in [*root.glob("*/*/tokenizer_config.json"), *root.glob("*/*/chat_template.json")]:
        if text := json.loads(path.read_text()).get("chat_template"):
            found[str(path.relative_to(root))] = text
    assert len(found) >= 18
    return found


def rendered(folder, template, **body):
    """The prompt's text under another template."""
    host = preprocessor(folder)
    chat = TemplateChat(ChatTemplate({"default": template}, "test", TOKENS), host.tokenizer, host.settings)
    result = chat.render(chat.adapt(read_conversation(host.validator.validate([body])[0], host.settings)))
    return result.mask.reveal(result.text)


@pytest.fixture(scope="module")
def by_transformers(smollm):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(smollm, **TOKENS)

    def render(template, messages, tools=None, **options):
        try:
            options.setdefault("add_generation_prompt", True)
            return tokenizer.apply_chat_template(
                messages, tools=tools, chat_template=template, tokenize=False, **options
            )
        except Exception:
            return None

    return render


def test_every_template_renders_as_transformers_renders_it(by_transformers):
    for name, text in all_templates().items():
        template = ChatTemplate({"default": text}, name, TOKENS)
        for messages, tools in CONVERSATIONS:
            for prompt in (True, False):
                try:
                    ours = template.render(messages, tools, prompt)
                except RequestError:
                    ours = None
                assert ours == by_transformers(text, messages, tools, add_generation_prompt=prompt), (name, messages)


def test_requests_give_the_reference_text_unless_the_template_would_lose_something(smollm, by_transformers):
    compared = 0
    for name, text in all_templates().items():
        for messages, tools in [*CONVERSATIONS[:2], *CONVERSATIONS[3:5]]:
            reference = by_transformers(text, messages, tools)
            try:
                ours = rendered(smollm, text, messages=messages, tools=tools or [])
            except RequestError as error:
                lost = reference is None or (tools and "Høyde" not in reference) or "Be brief" not in reference
                assert lost, (name, messages, error)
                continue
            # GLM-4's template wants tools on a message, and DeepSeek's wants arguments in a string.
            if not (tools and ("glm4" in name or "deepseek" in name)):
                assert ours == reference, (name, messages)
                compared += 1
    assert compared >= 45


def test_continuing_the_last_message_equals_transformers(smollm, by_transformers):
    for name, text in all_templates().items():
        messages = [user("Hi"), assistant("The tide is ")]
        reference = by_transformers(text, messages, continue_final_message=True, add_generation_prompt=False)
        assert rendered(smollm, text, messages=messages) == reference, name


def test_continuing_can_be_turned_off(smollm):
    messages, text = [user("Hi"), assistant("Yes")], preprocessor(smollm).tokenizer.decode
    assert text(ids_of(smollm, messages=messages, chat_template_kwargs={"continue_final_message": True})).endswith(
        "Yes"
    )
    assert text(ids_of(smollm, messages=messages, add_generation_prompt=False)).endswith("Yes<|im_end|>\n")
    assert text(ids_of(smollm, messages=messages, continue_final_message=False)).endswith("<|im_start|>assistant\n")
    with pytest.raises(RequestError, match="last message from the assistant"):
        ids_of(smollm, messages=[user("Hi")], continue_final_message=True)


def test_arguments_take_the_form_that_the_template_needs(smollm):
    qwen = all_templates()["checkpoints/qwen2.5-instruct/tokenizer_config.json"]
    deepseek = all_templates()["configs_only/deepseek-v3/chat_template.jinja"]
    for arguments in ('{"port": "Oslo"}', {"port": "Oslo"}):
        assert '"arguments": {"port": "Oslo"}}' in rendered(smollm, qwen, messages=round_trip(arguments), tools=TOOLS)
        assert '```json\n{"port": "Oslo"}\n```' in rendered(smollm, deepseek, messages=round_trip(arguments))


def test_no_template_prints_none_or_a_list(smollm):
    parts = [user([{"type": "text", "text": "H"}, {"type": "text", "text": "i"}])]
    for name, text in all_templates().items():
        joined = [rendered(smollm, text, messages=[user(words)]) for words in ("Hi", "H\ni")]
        assert rendered(smollm, text, messages=parts) in joined, name
        try:
            prompt = rendered(smollm, text, messages=round_trip('{"port": "Oslo"}'))
        except RequestError as error:
            assert error.cause == "template", name
        else:
            assert ("Oslo" in prompt, "1.8 m" in prompt, "None" in prompt) == (True, True, False), name


@pytest.mark.parametrize(
    ("name", "body", "words"),
    [
        (
            "chat_templates/phi3_5.jinja",
            {"messages": [user("A"), {"role": "tool", "content": "B"}]},
            r"drop messages\[1\]",
        ),
        ("chat_templates/phi3_5.jinja", {"messages": [user("Hi")], "tools": TOOLS}, "drop the tools"),
        ("checkpoints/llama-3-instruct/tokenizer_config.json", {"messages": round_trip({})}, "drop the tool calls"),
        (
            "configs_only/gemma-2-it/chat_template.jinja",
            {"messages": [system("A"), user("B")]},
            "System role not supported",
        ),
        ("chat_templates/gemma3.jinja", {"messages": [user("One"), user("Two")]}, "must alternate"),
        ("chat_templates/gemma3.jinja", {"messages": [{"role": "robot<eos>", "content": "A"}]}, r"messages\[0\].role"),
    ],
)
def test_what_a_template_drops_or_refuses_is_an_error(smollm, name, body, words):
    with pytest.raises(RequestError, match=words):
        rendered(smollm, all_templates()[name], **body)


def test_developer_is_system_unless_the_template_knows_it(smollm, qwen_chat):
    developer = {"role": "developer", "content": "Be brief."}
    for folder in (smollm, qwen_chat):
        assert ids_of(folder, messages=[developer, user("Hi")]) == ids_of(
            folder, messages=[system("Be brief."), user("Hi")]
        )
    template = "{% for m in messages %}{{ 'D' if m.role == 'developer' else 'O' }}{{ m.content }}{% endfor %}"
    assert rendered(smollm, template, messages=[developer]) == "DBe brief."


def test_where_a_template_comes_from(smollm, tmp_path):
    def says(word):
        return word + "{% for m in messages %}{{ m.content }}{% endfor %}{{ tools or '' }}"

    def first_word(name, files, settings=(), **body):
        folder = make_folder(tmp_path / name, files, base=smollm)
        return (
            preprocessor(smollm).tokenizer.decode(ids_of(folder, settings, messages=[user(" Hi")], **body)).split()[0]
        )

    named = [{"name": "tool_use", "template": says("tools")}, {"name": "default", "template": says("plain")}]
    files = edited(smollm, "tokenizer_config.json", chat_template=named)
    assert (first_word("a", files), first_word("b", files, tools=TOOLS)) == ("plain", "tools")
    files["chat_template.json"] = {"chat_template": says("json")}
    assert first_word("c", files) == "json"
    files["chat_template.jinja"] = b"\xef\xbb\xbf" + says("jinja\r\n").encode() + b"\r\n"
    assert first_word("d", files) == "jinja"
    assert first_word("e", files, {"chat_template": says("flag")}) == "flag"
    with pytest.raises(CheckpointError, match=r"chat_template\.jinja is not valid Jinja \(line 2"):
        first_word("f", {"chat_template.jinja": "\n{% for %}"})


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("{{ messages.__class__.__mro__ }}", "SecurityError"),
        ("{{ messages[0].__class__.__name__ }}", "SecurityError"),
        ("{{ messages.append(1) }}", "SecurityError"),
        ("{{ '{0.__class__.__name__}'.format(messages) }}", "SecurityError"),
        ("{{ 'a' * 10**10 }}", "--max-template-bytes"),
        ("{% for i in range(99999) %}{{ 'a' * 999 }}{% endfor %}", "--max-template-bytes"),
        ("{% set n = namespace(s='ab') %}{% for i in range(99) %}{% set n.s = n.s + n.s %}{% endfor %}", "bytes"),
        (
            "{% set r = range(99999) %}{% for i in r %}{% for j in r %}{% endfor %}{% endfor %}",
            "--max-template-seconds",
        ),
    ],
)
def test_the_sandbox_holds(template, words):
    with pytest.raises(RequestError, match=words):
        ChatTemplate({"default": template}, "test", {}).render([user("Hi")], max_size=10**6, max_seconds=0.2)


@pytest.mark.parametrize(
    ("name", "turn_end", "not_a_stop"),
    [
        ("chat_templates/gemma3.jinja", "<end_of_turn>", "<start_of_turn>"),
        ("chat_templates/phi3_5.jinja", "<|end|>", "<|user|>"),
        ("chat_templates/gptoss.jinja", "<|return|>", "<|end|>"),
        ("configs_only/glm-4.5/chat_template.jinja", "<|user|>", "<|assistant|>"),
        ("chat_templates/llama3_1.jinja", "<|eot_id|>", "<|start_header_id|>"),
    ],
)
def test_the_turn_end_is_found_from_the_template(mistral, tmp_path, name, turn_end, not_a_stop):
    added = {text: 32000 + n for n, text in enumerate({turn_end, not_a_stop, "<|assistant|>"})}
    files = {"added_tokens.json": added, "chat_template.jinja": all_templates()[name]}
    prompt = prepare(make_folder(tmp_path, files, base=mistral), messages=[user("Hi")])
    assert prompt.options["end_id"] == added[turn_end]
    assert sorted(prompt.reply.stop_ids) == [2, added[turn_end]]


class TestBuiltInLayouts:
    def test_qwen_encodes_role_and_content_apart(self, qwen_chat):
        assert ids_of(qwen_chat, messages=[user("\nHi")])[12:16] == [872, 198, 198, 13048]
        with pytest.raises(RequestError, match="no place for tools"):
            ids_of(qwen_chat, messages=[user("Hi")], tools=TOOLS)

    def test_glm4_tools_match_its_published_template(self, smollm):
        folder = checkpoint("glm-4-9b-chat")
        body = {"messages": round_trip({"port": "Oslo"}), "tools": TOOLS}
        ours = preprocessor(folder).tokenizer.decode(ids_of(folder, **body))
        assert ours.endswith('<|assistant|>tide\n{"port": "Oslo"}<|observation|>\n1.8 m<|assistant|>')
        published = rendered(smollm, all_templates()["chat_templates/xinference_glm4-chat.jinja"], **body)
        # The makers' revisions differ in the assistant's name, and Jinja trims a line break that their code keeps.
        assert ours == published.replace("名为 ChatGLM", "名为 GLM-4").replace("\n## ", "\n\n## ")

    def test_chatglm2_is_told_from_chatglm3_by_its_files(self, tmp_path):
        base = checkpoint("chatglm3-6b")
        files = edited(base, "tokenizer_config.json", name_or_path="THUDM/chatglm2-6b") | {"config.json": None}
        folder = make_folder(tmp_path / "chatglm3", files, base=base)
        text = "[Round 1]\n\n问：A\n\n答：B\n\n[Round 2]\n\n问：C\n\n答："
        assert ids_of(folder, messages=[user("A"), assistant("B"), user("C")]) == ids_of(base, text_input=text)
        assert prepare(folder, text_input="Hi").reply.stop_ids == [2]

    def test_chatglm3_with_a_template_keeps_one_prefix(self, tmp_path):
        template = "[gMASK]sop{% for m in messages %}<|{{ m.role }}|>\n {{ m.content }}{% endfor %}<|assistant|>"
        base = checkpoint("chatglm3-6b")
        folder = make_folder(tmp_path, {"chat_template.jinja": template}, base=base)
        assert ids_of(folder, messages=[user("Hi")]) == ids_of(base, messages=[user("Hi")])

"""`--lora NAME=DIR` on each backend, with adapters that PEFT has saved."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import peft
import pytest
import torch
import transformers

from tests.support import nvidia
from tests.support.data import edited, make_folder
from tests.support.gateway import Gateway
from tests.support.server import Served
from tests.support.tensorrt_llm import TEXT, WithDouble
from tritok.cli import main

PROMPT = "The capital of France is"
WITH_LORA = {
    "plugins": {"lora_plugin": "auto"},
    "lora_config": {"lora_target_modules": ["attn_q", "attn_v", "mlp_gate"], "max_lora_rank": 8},
}


def adapted(base, seed, **options):
    torch.manual_seed(seed)
    options = {"r": 4, "lora_alpha": 8, "target_modules": ["q_proj", "v_proj"], **options}
    return peft.get_peft_model(base, peft.LoraConfig(init_lora_weights=False, **options))


def tiny(seed, **options):
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(vocab_size=16, num_hidden_layers=2, **sizes)
    return adapted(transformers.LlamaForCausalLM(config), seed, **options)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Two adapters of a tiny model: each one's folder, and PEFT's model."""
    adapters = {"sql": tiny(1, target_modules=["q_proj", "v_proj", "up_proj"]), "poems": tiny(2, use_rslora=True)}
    folder = tmp_path_factory.mktemp("adapters")
    for name, model in adapters.items():
        model.save_pretrained(folder / name)
    return {name: (folder / name, model) for name, model in adapters.items()}


def flags(saved):
    return [f"--lora={name}={folder}" for name, (folder, _) in saved.items()]


def test_an_adapter_changes_the_reply_as_peft_does_and_a_base_request_beside_it_is_unchanged(tmp_path, smollm):
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm)
    inputs = tokenizer(PROMPT, return_tensors="pt")

    def reply_of(model):
        ids = model.generate(**inputs, max_new_tokens=8, do_sample=False)[0, inputs.input_ids.shape[1] :]
        return tokenizer.decode(ids, skip_special_tokens=True)

    base = transformers.AutoModelForCausalLM.from_pretrained(smollm, dtype=torch.float32)
    plain = reply_of(base)
    model = adapted(base, 0, lora_alpha=32)
    model.save_pretrained(tmp_path)
    changed = reply_of(model)
    assert changed != plain

    with Served(smollm, "--dtype=float32", f"--lora=odd={tmp_path}", openai=True) as server:
        body = {"text_input": PROMPT, "max_tokens": 8, "temperature": 0}
        with ThreadPoolExecutor(4) as pool:
            replies = pool.map(lambda more: server.generate(**body, **more), [{"lora_name": "odd"}, {}] * 2)
        assert [reply["text_output"] for reply in replies] == [changed, plain] * 2
        assert "This server has odd" in server.refusal(**body, lora_name="even")

        gateway = Gateway(server.openai_port)
        first, second = gateway.client.models.list()
        assert (second.id, second.parent) == ("odd", first.id)
        for name, text in (("odd", changed), (first.id, plain)):
            reply = gateway.client.completions.create(model=name, prompt=PROMPT, max_tokens=8, temperature=0)
            assert (reply.model, reply.choices[0].text) == (name, text)
        assert gateway.post("/v1/completions", model="od", prompt=PROMPT).status_code == 404


def test_llm_is_set_up_for_the_adapters_and_given_the_one_that_is_named(tmp_path, mistral, saved):
    with WithDouble(tmp_path, mistral, "max_seq_len: 64", *flags(saved)) as server:
        [start] = server.calls("start")
        assert start["lora_config"]["lora_target_modules"] == ["attn_k", "attn_q", "attn_v", "mlp_gate"]
        assert (start["lora_config"]["max_lora_rank"], start["cuda_graph_config"]) == (4, None)
        poems = {"lora_name": "poems", "lora_int_id": 2, "lora_path": str(saved["poems"][0])}
        assert server.asked(lora_name="poems")["lora_request"] == poems
        assert server.asked()["lora_request"] is None


def test_an_engine_gets_the_weights_whenever_it_lacks_them(rig, saved):
    server = rig.ours("1.2.1", *flags(saved), **WITH_LORA)

    def sent_for(name):
        before = len(server.requests())
        assert server.stream(text_input=TEXT, lora_name=name)["text_output"].strip() == TEXT
        return server.requests()[before:]

    # Its cache holds one adapter, and `serve` has tried `poems` last.
    for name, has_weights in (("poems", [False]), ("sql", [False, True]), ("sql", [False]), ("poems", [False, True])):
        sent = sent_for(name)
        assert ["lora_weights" in request for request in sent] == has_weights
        if has_weights[-1]:
            check_against_peft(sent[-1], saved[name][1])
    server.generate(text_input=TEXT)
    assert "lora_task_id" not in server.seen()


def check_against_peft(request, model):
    """A row is the inward matrix and then the outward one. Their product is what the adapter adds to a weight."""
    modules = {1: "self_attn.q_proj", 3: "self_attn.v_proj", 7: "mlp.up_proj"}
    [rows], [config] = request["lora_weights"], request["lora_config"]
    assert len(config) == sum(name.endswith("lora_A") for name, _ in model.named_modules())
    for row, (number, layer, rank) in zip(rows, config, strict=True):
        module = model.get_submodule(f"base_model.model.model.layers.{layer}.{modules[number]}")
        expected = module.get_delta_weight("default").detach().numpy()
        height, width = expected.shape
        inward, outward, _ = np.split(np.array(row), [rank * width, rank * (width + height)])
        assert np.allclose(outward.reshape(height, rank) @ inward.reshape(rank, width), expected, atol=5e-3)


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"adapter_config.json": None}, "Give the folder that PEFT saved it to"),
        ({"adapter_model.safetensors": None}, "safe_serialization"),
        ({"adapter_model.safetensors": "version https://git-lfs.github.com/spec/v1\n"}, "Git LFS"),
        ({"peft_type": "IA3"}, "only LoRA"),
        ({"use_dora": True}, "sets use_dora"),
    ],
)
def test_an_adapter_that_cannot_be_used_is_refused_at_once(tmp_path, byte_model, saved, capsys, files, words):
    folder = saved["sql"][0]
    if "." not in next(iter(files)):
        files = edited(folder, "adapter_config.json", **files)
    adapter = make_folder(tmp_path / "adapter", files, folder)
    assert main(["init", str(byte_model), "--backend=llmapi", f"--lora=a={adapter}", f"-o{tmp_path}/models"]) == 1
    assert words in capsys.readouterr().err


def test_an_adapter_must_fit_the_model_and_the_engine(tmp_path, byte_model, saved, capsys):
    wider = make_folder(tmp_path / "wider", {"config.json": json.dumps({"hidden_size": 16})}, byte_model)
    assert main(["init", str(wider), "--backend=llmapi", *flags(saved), f"-o{tmp_path}/models"]) == 1
    assert "made for another model" in capsys.readouterr().err
    engine = nvidia.make_engine(tmp_path / "engine", model={"vocab_size": 258})
    assert main(["init", str(byte_model), f"--engine={engine}", *flags(saved), f"-o{tmp_path}/models"]) == 1
    assert "--lora_target_modules attn_q attn_v mlp_gate --max_lora_rank 4" in capsys.readouterr().err

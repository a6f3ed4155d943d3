"""The benchmarks run, and their contenders give the same replies."""

from benchmarks import agents, streams
from benchmarks.contenders import tritok_on
from benchmarks.conversations import REPLAYED, AgentConversation
from benchmarks.rig import FreshText, write_rig
from benchmarks.speed import Bench
from tests.support.data import checkpoint, preprocessor, user
from tests.support.server import Served


def test_the_benchmark_runs_and_its_contenders_agree(tmp_path, smollm):
    """No time is asserted. Each call checks its own reply."""
    write_rig(tmp_path, str(smollm))
    with Served("--model-repository", tmp_path) as server:
        bench = Bench(server, FreshText(str(smollm)), scale=0.05, rounds=1)
        assert bench.preprocessing(50, 100).keys() == {"ours", "baseline", "floor"}
        assert all(cost.cpu > 0 for cost in bench.ensemble(20, 10, 100, clients=2).values())


def test_an_agents_turns_get_their_call_back(tmp_path):
    model, conversation, bodies = checkpoint("qwen2.5-instruct"), AgentConversation(0, 2, has_strict_tool=True), []
    for _ in range(4):
        conversation.add_turn(100, "<|im_end|>")
        bodies.append({"messages": conversation.messages, "tools": conversation.tools})
    reply_tokens = len(preprocessor(model).tokenizer.encode(REPLAYED))
    with tritok_on(model, tmp_path, stand_in=False, step_seconds=0.001) as (gateway, _):
        tokens, cpu_ms = agents.measure([gateway], bodies, reply_tokens)
    assert tokens > 1000 and cpu_ms["gateway"] > 0


def test_the_comparison_with_dynamo_gets_the_same_reply_on_both_of_our_routes(tmp_path, smollm):
    chats = [[user("When is high tide? " * 20)]] * 4
    with tritok_on(smollm, tmp_path, stand_in=True) as routes:
        gateway, direct = (streams.run(route, chats, 10, clients=2) for route in routes)
    assert gateway.texts == direct.texts and "high tide" in gateway.texts[0]
    assert gateway.cpu_ms["gateway"] > 0 and direct.cpu_ms["ensemble"] > 0

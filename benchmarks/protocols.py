"""An agent's conversation in the form of each API. `read` gives a reply's arguments and its prompt's length."""

import json

from benchmarks.costly import CHAT


class Chat:
    path = CHAT

    @staticmethod
    def body(conversation, max_tokens):
        options = {"max_tokens": max_tokens, "stream_options": {"include_usage": True}}
        return {"messages": conversation.messages, "tools": conversation.tools, **options}

    @staticmethod
    def read(events, is_stream):
        parts = [choice["delta" if is_stream else "message"] for event in events for choice in event["choices"]]
        pieces = [call["function"].get("arguments") or "" for part in parts for call in part.get("tool_calls") or ()]
        return "".join(pieces), events[-1]["usage"]["prompt_tokens"]


class Responses:
    path = "/v1/responses"

    @staticmethod
    def body(conversation, max_tokens):
        items = []
        for message in conversation.messages:
            role, text = message["role"], message["content"]
            if role == "tool":
                items.append({"type": "function_call_output", "call_id": message["tool_call_id"], "output": text})
            elif text:
                items.append({"role": role, "content": text})
            for call in message.get("tool_calls", ()):
                items.append({"type": "function_call", "call_id": call["id"], **call["function"]})
        tools = [{"type": "function", **tool["function"]} for tool in conversation.tools]
        return {"input": items, "tools": tools, "max_output_tokens": max_tokens}

    @staticmethod
    def read(events, is_stream):
        response = events[-1]["response"] if is_stream else events[-1]
        return response["output"][-1]["arguments"], response["usage"]["input_tokens"]


class Messages:
    path = "/v1/messages"

    @staticmethod
    def body(conversation, max_tokens):
        system, *others = conversation.messages
        turns = []
        for message in others:
            role, text = message["role"], message["content"]
            blocks = [{"type": "text", "text": text}] if text else []
            if role == "tool":
                role = "user"
                blocks = [{"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": text}]
            for call in message.get("tool_calls", ()):
                name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
                blocks.append({"type": "tool_use", "id": call["id"], "name": name, "input": arguments})
            turns.append({"role": role, "content": blocks})
        tools = [dict(tool["function"]) for tool in conversation.tools]
        for tool in tools:
            tool["input_schema"] = tool.pop("parameters")
        return {"system": system["content"], "messages": turns, "tools": tools, "max_tokens": max_tokens}

    @staticmethod
    def read(events, is_stream):
        if not is_stream:
            return json.dumps(events[0]["content"][-1]["input"]), events[0]["usage"]["input_tokens"]
        pieces = [event.get("delta", {}).get("partial_json", "") for event in events]
        return "".join(pieces), events[0]["message"]["usage"]["input_tokens"]


PROTOCOLS = (Chat, Responses, Messages)

"""A plugin that puts the operator's rules first in every chat.

    tritok serve --plugin examples/house_prompt.py

Copy it, and write your own rules. A `text_input` is a finished prompt, so it is left as it is.
"""

from typing import Any

RULES = "You are the assistant of Harbour Ferries. Answer briefly, and only about our routes and timetables."


def edit_request(request: dict[str, Any]) -> dict[str, Any]:
    messages = request.get("messages")
    if not messages:
        return request
    first = messages[0]
    if first["role"] not in ("system", "developer"):
        messages.insert(0, {"role": "system", "content": RULES})
    # Many templates take only one system message, so the client's own joins the rules.
    elif isinstance(first["content"], str):
        first["content"] = f"{RULES}\n\n{first['content']}"
    else:
        first["content"] = [{"type": "text", "text": f"{RULES}\n"}, *first["content"]]
    return request

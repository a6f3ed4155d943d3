"""The steps that place system and developer messages, wherever in a conversation they come."""

from tritok.checkpoint.template.chat_template import Message
from tritok.checkpoint.template.probe import Place, TemplateForms
from tritok.preprocessing.chat.messages import INSTRUCTING_ROLES, join_contents
from tritok.settings import Settings


def place_instructions(messages: list[Message], forms: TemplateForms, settings: Settings) -> list[Message]:
    """Keeps each instruction where it is, as a turn of its own if the template takes one there.

    Otherwise those at the start become one, and a later one joins the user's turn or the result beside it. None moves
    to the top, since the whole history would then miss the engine's cache.
    """
    placed: list[Message] = []
    waiting: list[Message] = []
    for message in messages:
        if message["role"] in INSTRUCTING_ROLES:
            waiting.append(message)
        elif not waiting or (placed and message["role"] == "tool"):
            # Nothing comes between a call and its results.
            placed.append(message)
        else:
            _add(placed, waiting, [message], forms)
            waiting = []
    if waiting:
        _add(placed, waiting, [], forms)
    return placed


def keep_system_message(messages: list[Message], forms: TemplateForms, settings: Settings) -> list[Message]:
    """Puts the system message into the last question, as the template did before that question led to a call."""
    if not (forms.drops_system_after_result and messages[0]["role"] == "system" and messages[-1]["role"] == "tool"):
        return messages
    questions = [n for n, message in enumerate(messages) if message["role"] == "user"]
    if not questions:
        return messages
    n = questions[-1]
    return [*messages[1:n], _merged(messages[n], [messages[0], messages[n]]), *messages[n + 1 :]]


def _add(placed: list[Message], instructions: list[Message], following: list[Message], forms: TemplateForms) -> None:
    """Adds a run of instructions to `placed`, and then the message that follows them, if there is one."""
    before = placed[-1]["role"] if placed else ""
    is_before_question = bool(following) and following[0]["role"] == "user"
    place = Place.BEFORE_QUESTION
    if not placed:
        place = Place.SECOND
    elif not is_before_question:
        place = {"user": Place.AFTER_QUESTION, "tool": Place.AFTER_RESULT}.get(before, place)

    turns = [_as_turn(message, place, forms) for message in instructions]
    if not placed:
        first = instructions[0]
        turns[0] = first | {"role": forms.developer_role} if first["role"] == "developer" else first
    if all(turns):
        placed += turns + following
    elif not placed:
        placed += [_merged(instructions[0], instructions) | {"role": "system"}, *following]
    elif is_before_question:
        placed.append(_merged(following[0], instructions + following))
    elif before == "user" or (before == "tool" and not forms.takes_user_after_result):
        placed[-1] = _merged(placed[-1], [placed[-1], *instructions])
        placed += following
    else:
        placed += [_merged(instructions[0], instructions) | {"role": "user"}, *following]


def _as_turn(message: Message, place: Place, forms: TemplateForms) -> Message:
    """Returns an instruction with the role under which the template takes it in this place. Empty if there is none."""
    if "tools" in message:
        # Such a message declares tools, which no other turn could do.
        return message
    roles = ["system", forms.developer_role]
    if message["role"] == "developer":
        roles.reverse()
    return next((message | {"role": role} for role in roles if (role, place) not in forms.refused_places), {})


def _merged(into: Message, messages: list[Message]) -> Message:
    return into | {"content": join_contents([message["content"] for message in messages], "\n\n")}

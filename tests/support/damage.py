"""Seeded random damage to one model's folder, of the kinds that editing and copying cause."""

import re
import shutil

_LINES = (
    'engine_folder { path: "/e" }',
    "max_batch_size: 4",
    'backend: "python"',
    'platform: "ensemble"',
    "dynamic_batching { preferred_batch_size: [ 100000 ] }",
    "instance_group [ { kind: KIND_CPU, gpus: [ 0 ] } ]",
    "version_policy { specific { versions: [ 2 ] } }",
    "version_policy: { all { } }",
    "response_cache { enable: false }",
    "model_transaction_policy { decoupled: True }",
    'default_model_filename: "stage.py"',
    'parameters { key: "note" value: { string_value: "C:\\models" } }',
    'parameters: [ { key: "note", value: { string_value: "a" "b" } } ];',
    'input [ { name: "MORE" data_type: TYPE_INT32 dims: [ 1 ] } ]',
    'input [ { name: "MORE" data_type: TYPE_INT32 dims: [ 1 ] optional: true }, ]',
    'output { name: "MORE" data_type: TYPE_FP32 dims: [ 2, 3 ] reshape: { shape: [ 6 ] } }',
    "# a note",
    "// a note",
)
# What to find in a config, and what may take its place.
_EDITS = (
    (r"TYPE_\w+", ("TYPE_UINT32", "TYPE_STRING", "TYPE_FP32", "TYPE_INT", "INT32", '"TYPE_INT32"')),
    (r"(?<=dims: )\[.*?\]", ("[1]", "[-1]", "[2]", "[0]", "[]", "[-1, -1]", "[1 1]", "-1")),
    (r"(?<=max_batch_size: )\d+", ("0", "1", "64", "-1", "100000", "8.0", '"8"', "${batch}", "0x10")),
    (r"(?<=model_version: )-1", ("1", "2", "0")),
    (r"optional: true", ("", "optional: false", "optional: yes", "optional: True")),
    (r"decoupled: \w+|model_transaction_policy \{", ("model_transaction_policy { decoupled: true",)),
    (r'(?<=backend: )"python"', ('"pyton"', '""', "python", '"onnxruntime"')),
    (r"  *(?:in|out)put_map \{[^}]*\}\n", ("",)),
    (r"(?m)^(?:in|out)put \{.*\n", ("",)),
    (r"(?m)^.*\n", ("", r"\g<0>\g<0>")),
    (r'(?<=name: ")\w|(?<=key: ")\w|(?<= value: ")\w', ("x",)),
    (r"\w(?=\w*:)", ("",)),
    (r'[{}\[\]":,]', ("", r"\g<0>\g<0>")),
    (r"(?m)$", (",", ";", " ")),
)


def damage(folder, rng):
    """Returns what it did."""
    config, draw = folder / "config.pbtxt", rng.random()
    text = config.read_text()
    if draw < 0.15:
        action = rng.choice(_FOLDER_DAMAGE)
        action(folder)
        return action.__name__
    if draw < 0.3:
        line = rng.choice(_LINES)
        config.write_text(f"{text}{line}\n")
        return f"added {line}"
    pattern, replacements = rng.choice([edit for edit in _EDITS if re.search(edit[0], text)])
    match = rng.choice(list(re.finditer(pattern, text)))
    new = match.expand(rng.choice(replacements))
    config.write_text(text[: match.start()] + new + text[match.end() :])
    return f"line {text.count(chr(10), 0, match.start()) + 1}: {match[0]!r} became {new!r}"


def _remove_the_folder(folder):
    shutil.rmtree(folder)


def _remove_the_config(folder):
    (folder / "config.pbtxt").unlink()


def _remove_the_version(folder):
    shutil.rmtree(folder / "1")


def _empty_the_version(folder):
    for path in (folder / "1").iterdir():
        path.unlink()


def _number_the_version_2(folder):
    (folder / "1").rename(folder / "2")


def _name_the_version_v1(folder):
    (folder / "1").rename(folder / "v1")


def _add_an_empty_version(folder):
    (folder / "2").mkdir()


def _add_a_notebooks_folder(folder):
    (folder / ".ipynb_checkpoints").mkdir()


def _cut_the_code(folder):
    (folder / "1/model.py").write_text("class TritonPythonModel")


def _empty_the_code(folder):
    (folder / "1/model.py").write_text("")


def _save_with_a_byte_order_mark(folder):
    (folder / "config.pbtxt").write_text((folder / "config.pbtxt").read_text(), "utf-8-sig")


def _save_with_windows_line_ends(folder):
    (folder / "config.pbtxt").write_text((folder / "config.pbtxt").read_text(), newline="\r\n")


_FOLDER_DAMAGE = (
    *(_remove_the_folder, _remove_the_config, _remove_the_version, _empty_the_version, _number_the_version_2),
    *(_name_the_version_v1, _add_an_empty_version, _add_a_notebooks_folder, _cut_the_code, _empty_the_code),
    *(_save_with_a_byte_order_mark, _save_with_windows_line_ends),
)

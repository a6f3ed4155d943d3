"""The `tritok` command. Each module under `commands` is one subcommand, with `add_arguments` and `run`."""

import argparse
import importlib
import io
import itertools
import logging
import os
import sys
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from tritok import __version__
from tritok.errors import TritokError, closest

# It names the flags that a command has taken off its own command line, and that must still win over `--config`.
HIDDEN_FLAGS_VARIABLE = "TRITOK_HIDDEN_FLAGS"

_COMMANDS = {
    "serve": "check a model and run Triton on it",
    "gateway": "serve OpenAI's and Anthropic's APIs for a running Triton",
    "init": "write a Triton model repository",
    "check": "find what is wrong with a server, a log, an engine or a repository",
    "health": "check that a running server can answer",
    "inspect": "show what is resolved from a checkpoint, and from which file",
    "encode": "show the ids that the engine would get",
    "chat": "chat with a running server in the terminal",
}


class _CommandParser(argparse.ArgumentParser):
    """Takes options between positionals, as in `encode MODEL --json TEXT`."""

    _inside = False

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        if self._inside or "--" in args:
            return super().parse_known_args(args, namespace)
        self._inside = True
        return self.parse_known_intermixed_args(args, namespace)


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 0 for success and 1 for a refusal or a failed check. Wrong usage exits with 2."""
    parser = argparse.ArgumentParser(prog="tritok", description="The text front end for Triton + TensorRT-LLM.")
    parser.add_argument("--version", action="version", version=f"tritok {__version__}")
    subcommands = parser.add_subparsers(metavar="COMMAND", required=True, parser_class=_CommandParser)
    if arguments is None:
        arguments = sys.argv[1:]
    model = None
    for name, about in _COMMANDS.items():
        description = f"{about[0].upper()}{about[1:]}."
        command = subcommands.add_parser(name, help=about, description=description, allow_abbrev=False)
        # Only the chosen one is imported, since `check` must run on a bare Python.
        if name in arguments[:1]:
            module = importlib.import_module(f"tritok.cli.commands.{name}")
            module.add_arguments(command)
            command.add_argument(
                "--config", metavar="FILE", help="YAML with any of these flags as its keys; the command line wins"
            )
            command.set_defaults(run=module.run, parser=command)
            from_file, model = _read_config(command, arguments[1:])
            arguments = [name, *from_file, *arguments[1:]]
    options, unknown = parser.parse_known_args(arguments)
    if model is not None and options.model is None:
        options.model = model
    if unknown:
        advice = suggestion(unknown, options.parser._option_string_actions)
        message = f"unrecognized arguments: {' '.join(unknown)}. {advice or f'See {options.parser.prog} --help.'}"
        options.parser.exit(2, f"{options.parser.prog}: error: {message}\n")

    if isinstance(sys.stdout, io.TextIOWrapper):
        # A token or a reply may hold any character, and the locale may be ASCII.
        sys.stdout.reconfigure(errors="backslashreplace")
    log = logging.getLogger("tritok")
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("tritok: %(message)s"))
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        return int(options.run(options) or 0)
    except TritokError as error:
        print(f"tritok: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    finally:
        log.removeHandler(handler)


def _read_config(command: argparse.ArgumentParser, arguments: Sequence[str]) -> tuple[list[str], str | None]:
    """Returns the arguments that `--config` adds to the command line, and its model."""
    finder = argparse.ArgumentParser(command.prog, add_help=False, allow_abbrev=False)
    finder.add_argument("--config", metavar="FILE", action="append")
    paths = finder.parse_known_args(arguments)[0].config
    hidden = os.environ.pop(HIDDEN_FLAGS_VARIABLE, "").split()
    if not paths:
        return [], None
    if len(paths) > 1:
        command.error("--config takes one file; give it once")
    from tritok.cli.config_file import arguments_from

    flags = itertools.takewhile(lambda argument: argument != "--", arguments)
    given = {flag.partition("=")[0] if flag.startswith("--") else flag[:2] for flag in flags}
    try:
        return arguments_from(Path(paths[0]).expanduser(), command, given.union(hidden))
    except ValueError as error:
        command.exit(2, f"{command.prog}: error: --config {paths[0]} cannot be used: {error}.\n")


def _in_llm_args(setting: str) -> str:
    return f"--llm-args '{setting}'"


# vLLM's flags, and what takes their place.
_FROM_VLLM = {
    "--model": "MODEL, without a flag",
    "--port": "--openai-port",
    "--max-model-len": "--max-sequence-tokens",
    "--tensor-parallel-size": _in_llm_args("tensor_parallel_size: N"),
    "-tp": _in_llm_args("tensor_parallel_size: N"),
    "--pipeline-parallel-size": _in_llm_args("pipeline_parallel_size: N"),
    "-pp": _in_llm_args("pipeline_parallel_size: N"),
    "--gpu-memory-utilization": _in_llm_args("kv_cache_config: {free_gpu_memory_fraction: F}")
    + ", or on an engine --engine-param kv_cache_free_gpu_mem_fraction=F. F is a share of the memory left free",
    "--max-num-seqs": _in_llm_args("max_batch_size: N"),
    "--max-num-batched-tokens": _in_llm_args("max_num_tokens: N"),
    "--kv-cache-dtype": _in_llm_args("kv_cache_config: {dtype: fp8}"),
    "--enable-prefix-caching": _in_llm_args("kv_cache_config: {enable_block_reuse: true}"),
    "--enable-chunked-prefill": _in_llm_args("enable_chunked_prefill: true"),
    "--enforce-eager": _in_llm_args("cuda_graph_config: null"),
    "--speculative-config": _in_llm_args("speculative_config: {...}"),
    "--quantization": "no flag: serve a checkpoint that is quantised already",
    "--enable-auto-tool-choice": "no flag: tool calls are read by default",
    "--tool-call-parser": "no flag: the format is found from the template. --tool-parser overrides that",
    "--enable-lora": "--lora NAME=DIR",
    "--lora-modules": "--lora NAME=DIR",
    "--override-generation-config": "--request-defaults",
    "--default-chat-template-kwargs": "--request-defaults, with chat_template_kwargs in it",
    "--limit-mm-per-prompt": "--max-media-items",
    "--allowed-media-domains": "--allowed-media-hosts",
    "--disable-log-requests": "--access-log off",
    "--disable-uvicorn-access-log": "--access-log off",
}


def suggestion(unknown: Sequence[str], flags: Collection[str]) -> str:
    """A sentence for each unknown flag that has one. `flags` are the command's own."""
    sentences = []
    for argument in unknown:
        given = argument.partition("=")[0]
        if not given.startswith("-"):
            continue
        usual = given.replace("_", "-").lower()
        # Only the commands that take a deployment's settings have anything of vLLM's.
        if usual in _FROM_VLLM and "--backend" in flags:
            sentences.append(f"{given} is vLLM's. Here, use {_FROM_VLLM[usual]}.")
            continue
        completions = (flag for flag in flags if flag.startswith(usual) and len(usual) > 4)
        if meant := closest(f"--{usual.lstrip('-')}", flags) or next(completions, ""):
            sentences.append(f"For {given}, did you mean {meant}?")
    return " ".join(sentences)

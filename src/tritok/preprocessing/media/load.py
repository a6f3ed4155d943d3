"""Loads a checkpoint's transformers processor, without the parts that only video needs."""

import contextlib
import inspect
from importlib.util import find_spec
from typing import Any

import numpy as np

from tritok.checkpoint.families import tokenizer_class
from tritok.checkpoint.files import Folder
from tritok.checkpoint.modality import Modality, image_processor_config, named_processor
from tritok.checkpoint.model import Checkpoint
from tritok.errors import CheckpointError, one_line

# Parts of a processor that an image never reaches.
_UNUSED_PARTS = ("video_processor", "feature_extractor", "audio_processor")


def load_processor(checkpoint: Checkpoint, modality: Modality, trust_remote_code: bool) -> Any:
    """Raises `CheckpointError`."""
    try:
        import transformers
    except ImportError:
        raise CheckpointError("Its processor needs transformers. Install tritok[media].") from None
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        processor = _load(checkpoint, modality, trust_remote_code)
        if modality.plain == "fuyu":
            _bridge_patches(processor.image_processor)
    except CheckpointError:
        raise
    except Exception as error:
        raise _unloadable(error) from None
    finally:
        transformers.logging.set_verbosity(level)
    return processor


def _unloadable(error: Exception) -> CheckpointError:
    if "torchvision" in f"{error} {error.__cause__}".lower():
        return CheckpointError("Its processor needs torchvision. Install the release that fits your torch.")
    fix = "Check the processor's config files."
    if isinstance(error, ImportError):
        fix = "Install tritok[media]."
    return CheckpointError(f"transformers cannot load its processor ({one_line(str(error), 300)}). {fix}")


def _load(checkpoint: Checkpoint, modality: Modality, trust_remote_code: bool) -> Any:
    import transformers

    folder = checkpoint.folder
    named = _processor_class(folder, modality)
    if named is None and trust_remote_code:
        return transformers.AutoProcessor.from_pretrained(folder.path, trust_remote_code=True)
    if named is None:
        raise CheckpointError(
            f"transformers {transformers.__version__} has no {modality.processor or 'processor for it'}. "
            "Upgrade it or, if the checkpoint brings its own and you trust that, pass --trust-remote-code."
        )
    # Its warnings are about calls that the user did not make.
    transformers.logging.get_logger(named.__module__).setLevel(transformers.logging.ERROR)
    parameters = inspect.signature(named.__init__).parameters
    # Without torchvision, a class that needs it is a stub with no parameters, which says so when it is used.
    if "image_processor" not in parameters or (modality.processor and "video_processor" not in parameters):
        return named.from_pretrained(folder.path, trust_remote_code=trust_remote_code)

    # Loading the video part needs torchvision, and a processor refuses to be built without one.
    still = type(named.__name__, (named,), {"check_argument_for_proper_class": lambda *_: None})
    arguments = {key: value for key, value in folder.json("processor_config.json").items() if key in parameters}
    arguments |= {part: None for part in _UNUSED_PARTS if part in parameters}
    if "video_processor" in parameters and find_spec("torchvision"):
        # MiniCPM-V's processor reads its settings, even for images.
        with contextlib.suppress(Exception):
            arguments["video_processor"] = transformers.AutoVideoProcessor.from_pretrained(
                folder.path, trust_remote_code=trust_remote_code
            )
    arguments["image_processor"] = _image_processor(folder, trust_remote_code)
    arguments["tokenizer"] = _tokenizer(checkpoint, modality.anchor, trust_remote_code)
    return still(**arguments)


def _tokenizer(checkpoint: Checkpoint, anchor: str, trust_remote_code: bool) -> Any:
    """The first of transformers' tokenizers that gives the placeholder its id in the checkpoint's files.

    AutoTokenizer goes by `model_type`. For Mistral it may pick a class that reads every control string as text, and
    for Qwen3.5 one that finds no vocabulary in vocab.json.
    """
    import transformers

    names = ("AutoTokenizer", tokenizer_class(checkpoint.folder), "PreTrainedTokenizerFast")
    failure: Exception = CheckpointError(
        f"transformers gives {anchor} another id than the checkpoint's files do. "
        "Serve it with the tokenizer.json that the model was trained with."
    )
    for name in names:
        if not hasattr(transformers, name):
            continue
        try:
            tokenizer = getattr(transformers, name).from_pretrained(
                checkpoint.folder.path, trust_remote_code=trust_remote_code
            )
        except Exception as error:
            if name == names[0]:
                failure = error
            continue
        if checkpoint.tokenizer.token_id(anchor) in tokenizer.encode(anchor, add_special_tokens=False):
            return tokenizer
    raise failure


def _processor_class(folder: Folder, modality: Modality) -> Any:
    import transformers
    from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

    if modality.processor:
        return getattr(transformers, modality.processor, None)
    by_model_type = PROCESSOR_MAPPING_NAMES.get(folder.config.get("model_type"), "")
    named = getattr(transformers, named_processor(folder), None) or getattr(transformers, by_model_type, None)
    if inspect.isclass(named) and named.__name__.endswith("Processor"):
        return named
    return None


def _image_processor(folder: Folder, trust_remote_code: bool) -> Any:
    import transformers

    saved, options = image_processor_config(folder), {}
    # Some exports name the areas in `size` in a way that transformers 4.57 refuses.
    if "max_pixels" in (saved.get("size") or ()) and {"min_pixels", "max_pixels"} <= saved.keys():
        options["size"] = {"shortest_edge": saved["min_pixels"], "longest_edge": saved["max_pixels"]}
    # Qwen2.5-VL's first revision has this name for Qwen2-VL's class, and its fine-tunes keep it.
    if str(saved.get("image_processor_type")).startswith("Qwen2_5_VLImageProcessor"):
        return transformers.Qwen2VLImageProcessor.from_dict(dict(saved), **options)
    return transformers.AutoImageProcessor.from_pretrained(folder.path, trust_remote_code=trust_remote_code, **options)


def _bridge_patches(pixels: Any) -> None:
    """Without torchvision, Fuyu's processor hands a tensor to code for arrays, and expects a batch of tensors back."""
    if type(pixels).__name__.endswith("Pil"):
        import torch

        cut = pixels.patchify_image

        def patchify_image(image: Any, **options: Any) -> Any:
            patches = torch.as_tensor(cut(np.asarray(image), **options))
            return patches.reshape(1, *patches.shape[-2:])

        pixels.patchify_image = patchify_image

"""Errors of Triton's model repositories: configs, folders, ensembles and Python models."""

from tritok.check.known_errors.entry import CHECK, INTO, NOT_AN_INTEGER, WHOLE, KnownError

ERRORS = (
    KnownError(
        "unfilled-variable",
        r"Expected \w{1,20}(?: or \w{1,20})?, got: \$|(?:for backend|unable to find) '\$\{"
        r"""|(?:Error|Exception|UNAVAILABLE):[^$]{0,400}?['"]\$\{\w{1,80}\}""",
        "A config.pbtxt still holds a ${...} of NVIDIA's template, which fill_template.py leaves without a word.",
        "a value in its place.",
        f"Fill it in. {CHECK}",
    ),
    KnownError(
        "text-as-number",
        NOT_AN_INTEGER + r"""(?!\s|(?:np\.str_\(|b)?['"](?:[<\[$]))""",
        "A Python model was given text where a whole number belongs, in a parameter or as an end or pad id.",
        "an integer.",
        "Correct the value. `tritok inspect MODEL` shows the right ids.",
    ),
    KnownError(
        "config-invalid",
        r"Error parsing text-format inference\.ModelConfig(?!.{0,60}got: \$)",
        "A config.pbtxt has a slip of syntax, or a field that this Triton does not know.",
        "only Triton's own fields. A backend's settings go under `parameters`.",
        f"Correct it. {CHECK}",
    ),
    KnownError(
        "not-a-model",
        r"failed to open text file for read \S{1,400}config\.pbtxt|Could not determine backend for model",
        "Triton takes every folder in the repository for a model, and this one is none.",
        "only models in the repository.",
        "Move the folder out, or give it a config.pbtxt.",
    ),
    KnownError(
        "name-mismatch",
        r"directory name must equal model name",
        "A model's folder and the name in its config.pbtxt differ.",
        "the same name for both.",
        "Rename one of them.",
    ),
    KnownError(
        "no-version",
        r"at least one version must be available under the version policy",
        "A model has no version folder. Git and Docker drop an empty one.",
        "a folder `1` in every model, ensembles too.",
        "Create it, with any file inside.",
    ),
    KnownError(
        "model-file-missing",
        r"model\.py does not exist in the model repository path|Failed to preinitialize Python stub: "
        r"Python model file not found",
        "A Python model has no model.py.",
        "model.py in its version folder.",
        f"Put it back. {CHECK}",
    ),
    KnownError(
        "step-without-model",
        r"contains models that are not available",
        "A step of the ensemble names a model that is not in the repository, or whose config Triton refused.",
        "a model for every step.",
        f"Put it back, or correct model_name. {CHECK}",
        follows=("unfilled-variable", "config-invalid", "name-mismatch"),
    ),
    KnownError(
        "ensemble-mismatch",
        r"inconsistent (?:data type|shape): |is mapp(?:ing to|ed from) non-existing|is not mapped to any ensemble"
        r"|which only allows maximum batch size",
        "The ensemble and one of its steps disagree on a tensor, or on max_batch_size.",
        "configs of one release for all models.",
        f"Make them agree. {CHECK}",
    ),
    KnownError(
        "output-not-written",
        r"output '[^']{1,200}' for ensemble '[^']{1,200}' is not written",
        "No step of the ensemble can produce this output: none maps it, or the step that does waits for a tensor "
        "that nothing produces.",
        "a source for every tensor.",
        f"Compare the names in each input_map and output_map. {CHECK}",
    ),
    KnownError(
        "output-not-set",
        r"at least one output is not set while no more ensemble steps",
        "A step of the ensemble did not return a tensor that a later step or the reply waits for.",
        "every mapped output in each step's response.",
        "Make the step return it, or remove its mapping. This often follows from a config.pbtxt and a model.py of "
        "different releases.",
    ),
    KnownError(
        "decoupled-join",
        r"receives inputs originated from different decoupled models",
        "A step after a streaming engine also takes a tensor from before it, which Triton cannot do.",
        "only the engine's outputs after the engine.",
        f"Remove that mapping; exclude_input_in_output leaves the prompt out. Or: {WHOLE}",
    ),
    KnownError(
        "input-unknown",
        r"unexpected inference input ['\"]",
        "The request has an input that the model's config.pbtxt does not declare.",
        "a client and configs of one release.",
        "Leave the input out, correct its name, or declare it.",
    ),
    KnownError(
        "input-missing",
        r"expected (?:\d{1,12} inputs|number of inputs between \d{1,12} and \d{1,12}) but got \d{1,12} inputs",
        "The request has fewer or more inputs than the model's config.pbtxt allows. If another model sent it, their "
        "files may be of different releases.",
        "every input that is not optional, and no undeclared one.",
        "Compare the request with the inputs in that config.",
    ),
    KnownError(
        "tensor-type",
        r"data-type is '\w{1,80}', but (?:model )?(?:'[^']{1,200}' )?expects|unexpected datatype TYPE_\w{1,80} for",
        "A tensor has another type than the model declares. Ids were UINT32 before 0.7, and are INT32 since.",
        "the type in the model's config.pbtxt.",
        f"Use a client and configs of one release. If preprocessing made the tensor, {INTO}",
    ),
    KnownError(
        "tensor-shape",
        r"unexpected shape for input|batch size does not match other inputs",
        "A tensor has another shape than the model declares.",
        "a batch axis first: [1, length] for ids, and [1, 1] for one value.",
        f"Correct the request. If preprocessing made the tensor, {INTO}",
    ),
    KnownError(
        "model-dead",
        r"Stub process (?:'[^']{1,200}' )?is (?:not healthy|unhealthy)",
        "The process of a Python model has died, though Triton may still call it ready.",
        "a running process.",
        "Restart Triton, and look in its log and in `dmesg` for the cause, which is often a lack of memory.",
    ),
)

"""Errors of the machine and the installation: GPUs, libraries, packages and MPI."""

from tritok.check.known_errors.entry import KnownError

_OWN_PACKAGES = "The surest cure is one of NVIDIA's images, with none of its packages replaced."

ERRORS = (
    KnownError(
        "out-of-memory",
        r"CUDA out of memory|OutOfMemoryError|CUDA runtime error(?!.{0,8}?cudaHostAlloc).{0,200}?out of memory"
        r"|Cuda Runtime \(out of memory\)|Error Code \d: OutOfMemory|CUDA error: out of memory"
        r"|CUDA_ERROR_OUT_OF_MEMORY|failed due to insufficient GPU memory",
        "The GPU's memory is full.",
        "room for the weights, the activations and the KV cache.",
        "See with nvidia-smi that no other process holds it. If the weights fit, lower max_batch_size, "
        "max_num_tokens or the KV cache's share (--engine-param kv_cache_free_gpu_mem_fraction, or "
        "kv_cache_config.free_gpu_memory_fraction in --llm-args). If not, quantize them or serve on more GPUs.",
    ),
    KnownError(
        "driver-too-old",
        r"CUDA driver version is insufficient|NVIDIA driver on your system is too old"
        r"|forward compatibility was attempted on non supported HW",
        "The host's NVIDIA driver is too old for this image, or the container was started without it.",
        "a driver for the image's CUDA.",
        "Start it with `--gpus all`. If nvidia-smi works inside it, upgrade the driver, or serve in an older image.",
    ),
    KnownError(
        "no-gpu",
        r"(?:Error|library|libraries): lib(?:cuda|nvidia-ml)\.so\.1: cannot open|RuntimeError: Found no NVIDIA driver"
        r"|RuntimeError: No CUDA GPUs are available|CUDA runtime error.{0,200}?no CUDA-capable device",
        "The process finds no GPU, or not the library of NVIDIA's driver.",
        "a GPU and its driver, even to import TensorRT-LLM.",
        "Start the container with `--gpus all`, and try nvidia-smi inside it. If that works, check "
        "CUDA_VISIBLE_DEVICES and LD_LIBRARY_PATH.",
    ),
    KnownError(
        "too-few-gpus",
        r"Only \d{1,12} GPUs are available, but \d{1,12} are required"
        r"|GPUs per node \d{1,12} must be at least as large as TP"
        r"|CUDA (?:runtime )?error.{0,200}?invalid device ordinal",
        "The model is to run on a GPU that is not visible here.",
        "a visible GPU for each rank.",
        "Give it more (`docker run --gpus`, CUDA_VISIBLE_DEVICES), or lower the parallel sizes. For several "
        "machines, run trtllm-serve on them, and tritok with `--backend remote --engine-url URL`.",
    ),
    KnownError(
        "no-kernel-for-gpu",
        r"no kernel image is available|is not compatible with the current PyTorch installation",
        "TensorRT-LLM, PyTorch or another package was built for another GPU, and has no kernel for this one.",
        "a build for this GPU's compute capability.",
        "Serve in an image of NVIDIA's that lists this GPU, or compile the package for it.",
    ),
    KnownError(
        "gpu-unsupported",
        r"Assertion failed: Unsupported architecture|fp8 blockscale gemm only support Hopper"
        r"|Unsupported SM version for FP8 block|pre SM 80 GPUs do not support",
        "The model's attention or number format needs a kernel that this release lacks for this generation of GPU.",
        "a GPU, a number format and a release that go together.",
        "On a new GPU, try a newer release or an unquantized checkpoint. On one before Ampere, use float16 and "
        "`--context_fmha disable`, or `--backend transformers`.",
    ),
    KnownError(
        "no-peer-access",
        r"peer access is not supported between these two devices|Can't enable access between nodes",
        "These GPUs cannot reach each other's memory, which TensorRT-LLM's own all-reduce needs.",
        "NCCL's all-reduce.",
        "Set `allreduce_strategy: NCCL` in --llm-args. Build an engine of 0.11 or older with "
        "`--use_custom_all_reduce disable`.",
    ),
    KnownError(
        "no-memory-pools",
        r"cudaDeviceGetDefaultMemPool.{0,40}?operation not supported",
        "The GPU's driver offers no CUDA memory pools, as is common on a virtual GPU.",
        "a GPU with memory pools.",
        "Serve on a whole GPU, without a virtual machine or passed through to it.",
    ),
    KnownError(
        "library-mismatch",
        r"(?:unable to load shared library|ImportError|OSError|symbol lookup error): [^:]{1,300}: undefined symbol"
        r"|\.so[.\d]{0,12}: undefined symbol: _Z",
        "Two compiled libraries come from different builds, such as the backend and TensorRT-LLM, or a package and "
        "PyTorch.",
        "libraries that were built together.",
        _OWN_PACKAGES,
    ),
    KnownError(
        "library-missing",
        r"(?:unable to load shared library|ImportError|OSError"
        r"|while loading shared libraries): [^:]{1,300}: cannot open shared object file|cannot load MPI library",
        "A shared library is absent or not on the loader's path, or only that of a different build is there.",
        "that library, in the version that its name gives.",
        f"Install it, or add its folder to LD_LIBRARY_PATH. {_OWN_PACKAGES}",
        follows=("no-gpu",),
    ),
    KnownError(
        "bindings-missing",
        r"No module named 'tensorrt_llm\.bindings",
        "Python finds TensorRT-LLM without its compiled part: a source tree hides the installed package, or it was "
        "built for another Python.",
        "the wheel for this Python.",
        "Start from a folder outside TensorRT-LLM's source tree, and install the wheel, not the source.",
    ),
    KnownError(
        "package-missing",
        r"ModuleNotFoundError: No module named",
        "The server imports a package that its Python lacks.",
        "the package in the server's environment. For Triton, that is the one of the first python3 on its PATH.",
        "Install it there.",
        follows=("bindings-missing",),
    ),
    KnownError(
        "package-version",
        r"cannot import name '\w{1,80}' from '(?:transformers|huggingface_hub|cuda|torch|tensorrt_llm)\b"
        r"|numpy\.dtype size changed",
        "A Python package has another version than the code that imports it was written for.",
        "the versions that this release of TensorRT-LLM pins.",
        f"`pip check` lists the conflicts. {_OWN_PACKAGES}",
        follows=("library-mismatch", "library-missing"),
    ),
    KnownError(
        "mpi-slots",
        r"not enough slots available in the system|allocated for this job are already filled",
        "Open MPI counts fewer slots than there are processes to start. A slot is a CPU core, or a task of a Slurm "
        "job.",
        "a slot for each rank, and one for the process that spawns them.",
        "Give it more, or set OMPI_MCA_rmaps_base_oversubscribe=1 (on Open MPI 5, "
        "PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe).",
    ),
    KnownError(
        "mpi-as-root",
        r"has detected an attempt to run as root",
        "Open MPI refuses to run as root.",
        "another user, or its permission.",
        "Set OMPI_ALLOW_RUN_AS_ROOT=1 and OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1.",
    ),
    KnownError(
        "mpi-spawn",
        r"MPI_ERR_SPAWN|Spawn.{0,300}?MPI_ERR_UNKNOWN",
        "Open MPI could not start TensorRT-LLM's workers. It cannot inside most Slurm jobs, and Open MPI 5 cannot "
        "on a host with a long name.",
        "an MPI that can spawn processes, or ranks that are started beforehand.",
        "Under srun or mpirun, start trtllm-serve through trtllm-llmapi-launch. On Open MPI 5, set PMIX_HOSTNAME to "
        "a short name.",
        follows=("mpi-slots", "mpi-as-root"),
    ),
    KnownError(
        "rank-killed",
        r"exited on signal 9 \(Killed\)",
        "A rank was killed from outside, most often because the host's memory ran out.",
        "host memory for all ranks while they load.",
        "Look in `dmesg` for the kill, and raise the memory limit of the container or job.",
    ),
    KnownError(
        "shared-memory",
        r"Failed to increase the shared memory pool|Unable to initialize shared memory key"
        r"|Error while creating shared memory segment",
        "Triton's Python models or NCCL have run out of shared memory.",
        "more room in /dev/shm.",
        "Start the container with --shm-size=2g, or more.",
    ),
    KnownError(
        "port-in-use",
        r"Socket '[^']{1,80}' already in use|\[Errno 98\].{0,100}?ddress already in use",
        "Another process listens on the server's port.",
        "a free port.",
        "Stop that process, which `ss -ltnp` names, or choose another port.",
    ),
)

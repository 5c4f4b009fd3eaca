"""Packages and programs that are missing, of another version, or built for something else."""

import os
import shutil
import sys
import zipfile

import pytest

from rankcall.diagnose.remedies import Remedy

from support.hangs.rig import TRANSFORMERS
from support.remedies.case import Case, edit, shell, together, variables, write
from support.tool_environments import LLAMA_FACTORY, environment

INSTALLED = 'sys.path.append(os.path.abspath("site-packages"))\n'  # It stands for that of the ranks' Python.
NEEDS_A_COMPILER = [pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")]
# An extension that calls a function by the name that it has in the torch whose headers it is built with.
EXTENSION = """
    #include <torch/version.h>
    #if TORCH_VERSION_MAJOR < 2
    #define get_num_threads get_max_threads
    #endif
    namespace at { int get_num_threads(); }
    int threads = at::get_num_threads();
"""
TORCH = "$(python -c 'import importlib.util as u; print(u.find_spec(\"torch\").submodule_search_locations[0])')"


def pip_install(version, **modules):
    """Installs a release of the package `schedules`, with these modules in it."""

    def build(job):
        about = f"schedules-{version}.dist-info"
        with zipfile.ZipFile(job.folder / f"schedules-{version}-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{about}/METADATA", f"Metadata-Version: 2.1\nName: schedules\nVersion: {version}\n")
            wheel.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
            wheel.writestr(f"{about}/RECORD", "")
            for name, source in {"__init__": "", **modules}.items():
                wheel.writestr(f"schedules/{name}.py", source)

    install = "python -m uv pip install --quiet --offline --no-cache --no-index --find-links . --target site-packages"
    return together(build, shell(f"{install} --python {sys.executable} schedules=={version}"))


def build_extension(headers):
    return shell(f"c++ -shared -fPIC -I{headers} ops.cpp -L{TORCH}/lib -Wl,--no-as-needed -ltorch_cpu -o ops.so")


def python_of(tool):
    return lambda job: job.env.update(RANKCALL_PYTHON=str(environment(tool) / "bin/python"))


def on_path(folder):
    return lambda job: job.env.update(PATH=f"{job.folder / folder}{os.pathsep}{os.environ['PATH']}")


CASES = [
    Case(
        Remedy.INSTALL,
        INSTALLED + "import schedules\ntrain(rate=schedules.RATE)",
        {
            "Install the package": pip_install("1", __init__="RATE = 0.05"),
            "put its folder on PYTHONPATH": variables(PYTHONPATH="{folder}/src"),
        },
        before=[write("src/schedules.py", "RATE = 0.05")],
        start="rankcall",
    ),
    Case(
        Remedy.MISSING_PART,
        INSTALLED + "from schedules.cosine import RATE\ntrain(rate=RATE)",
        {"Install the version that the project asks for": pip_install("2", cosine="RATE = 0.05")},
        before=[pip_install("1")],
    ),
    Case(
        Remedy.MATCHING_VERSIONS,
        INSTALLED + "from schedules import RATE\ntrain(rate=RATE)",
        {"Install the versions that the project asks for": pip_install("2", __init__="RATE = 0.05")},
        before=[pip_install("1")],
    ),
    Case(
        Remedy.SIGNATURE,
        INSTALLED + "import schedules\ntrain(rate=schedules.rate(warmup=1))",
        {
            "install the versions": pip_install("2", __init__="def rate(warmup): return 0.05"),
            "correct the call": edit("warmup=1", ""),
        },
        before=[pip_install("1", __init__="def rate(): return 0.05")],
    ),
    Case(
        Remedy.INSIDE_A_LIBRARY,
        INSTALLED + "import schedules\ntrain(rate=schedules.rate({'peak': 0.05}))",
        {
            "what your line passes": edit("{'peak': 0.05}", "type('Config', (), {'peak': 0.05})"),
            "install those that the project asks for": pip_install("2", __init__="def rate(c): return c['peak']"),
        },
        before=[pip_install("1", __init__="def rate(config): return config.peak")],
    ),
    Case(
        Remedy.UNKNOWN_FLAG,
        """
        from transformers import HfArgumentParser, TrainingArguments
        flags = "--output_dir out --use_cpu --evaluation_strategy no".split()
        HfArgumentParser(TrainingArguments).parse_args_into_dataclasses(flags)
        train_gpt(gpt())
        """,
        {"correct the arguments": edit("evaluation_strategy", "eval_strategy")},
        imports=TRANSFORMERS,
    ),
    Case(
        Remedy.NEWER_TRANSFORMERS,
        "import transformers\ntransformers.AutoConfig.from_pretrained('model')\ntrain()",
        {"Upgrade `transformers`": variables(RANKCALL_PYTHON=sys.executable)},
        before=[python_of(LLAMA_FACTORY), write("model/config.json", '{"model_type": "deepseek_v4"}')],
        start="rankcall",
    ),
    Case(
        Remedy.MISSING_PROGRAM,
        'import subprocess\nsubprocess.run(["decode-videos"], check=True)\ntrain()',
        {"put its folder on the ranks' PATH": on_path("tools")},
        before=[write("tools/decode-videos", "#!/bin/sh\n"), shell("chmod +x tools/*")],
    ),
    Case(
        Remedy.REBUILD,
        'torch.ops.load_library("ops.so")\ntrain()',
        {
            "a build that matches this torch": build_extension(
                f"{TORCH}/include/torch/csrc/api/include -I{TORCH}/include"
            )
        },
        before=[
            write("ops.cpp", EXTENSION),
            write("old/torch/version.h", "#define TORCH_VERSION_MAJOR 1\n"),
            build_extension("old"),
        ],
        marks=NEEDS_A_COMPILER,
    ),
    Case(
        Remedy.OLD_NCCL,
        'torch.ops.load_library("ops.so")\ntrain()',
        {"Take other NCCL versions off LD_LIBRARY_PATH": variables(LD_LIBRARY_PATH="")},
        before=[
            write("old/nccl.cpp", "int version = 1;"),
            write("new/nccl.cpp", 'extern "C" int ncclCommRegister() { return 0; }'),
            write("ops.cpp", 'extern "C" int ncclCommRegister();\nint status = ncclCommRegister();'),
            shell("for v in old new; do c++ -shared -fPIC $v/nccl.cpp -o $v/libnccl.so; done"),
            shell("c++ -shared -fPIC ops.cpp -Lnew -lnccl -Wl,--enable-new-dtags,-rpath,'$ORIGIN/new' -o ops.so"),
            variables(LD_LIBRARY_PATH="{folder}/old"),
        ],
        start="rankcall",
        marks=NEEDS_A_COMPILER,
    ),
    Case(
        Remedy.OLD_CXX_LIBRARY,
        'torch.ops.load_library("ops.so")\ntrain()',
        {"build it again with the system's own compiler": shell("c++ -shared -fPIC ops.cpp -o ops.so")},
        before=[
            write("ops.cpp", "#include <exception>\nauto handler = std::get_terminate();"),
            # A newer compiler's header calls a function that this system's libstdc++ lacks.
            write("newer/exception", "namespace std { int next_handler(); }\n#define get_terminate next_handler\n"),
            shell("c++ -shared -fPIC -Inewer ops.cpp -o ops.so"),
        ],
        marks=NEEDS_A_COMPILER,
    ),
    Case(
        Remedy.COMPILER,
        """
        from torch.utils import cpp_extension
        cpp_extension.load("ops", ["ops.cpp"], is_python_module=False)
        train()
        """,
        {"Provide a C++ compiler, ninja": variables(PATH=os.environ["PATH"])},
        before=[write("ops.cpp", "int one = 1;"), variables(PATH="{folder}", TORCH_EXTENSIONS_DIR="{folder}/built")],
        marks=NEEDS_A_COMPILER,
    ),
    Case(
        Remedy.NO_NCCL,
        'dist.init_process_group("nccl")\ntrain()',
        {"`gloo`": edit("nccl", "gloo")},
        joined=False,
        marks=[pytest.mark.skipif("__import__('torch').distributed.is_nccl_available()", reason="needs a CPU build")],
    ),
]

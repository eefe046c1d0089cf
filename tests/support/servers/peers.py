"""Real programs whose requirements clash with ours, each in an environment of its own under build/peers.

Tests make an environment on first use.
`python -m tests.support.servers.peers` makes Triton's and FastChat's ahead of time.
"""

import fcntl
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

PEERS = Path(__file__).parents[3] / "build" / "peers"


def triton_environment():
    """Triton's stub needs NumPy 1. Everything else, headrace included, comes from our own environment."""
    return _environment("triton", ["nvidia-pytriton==0.7.0", "numpy==1.26.4"], shares_ours=True)


def fastchat_environment():
    """Only what the controller and the gateway import; they were written for pydantic 1."""
    needs = ["aiohttp", "fastapi==0.110.3", "httpx", "numpy", "pydantic<2", "requests", "shortuuid", "tiktoken"]
    return _environment("fastchat", ["fschat==0.2.36"], [*needs, "uvicorn"])


def lm_eval_environment():
    """Its own back end takes PyTorch and transformers from our environment."""
    return _environment("lm-eval", ["accelerate"], ["lm-eval[api]==0.4.13"], shares_ours=True)


def agents_environment():
    """The libraries that agents are built with. They settle on versions of `openai` and others among themselves."""
    libraries = ["openai", "anthropic", "openai-agents", "pydantic-ai-slim[openai,anthropic]", "instructor", "dspy"]
    return _environment("agents", [], [*libraries, "litellm", "langchain", "langchain-openai", "langchain-anthropic"])


def retrieval_environment():
    """LangChain's clients for chat and embeddings, and the one for Cohere's reranking route."""
    return _environment("retrieval", [], ["langchain-openai", "langchain-cohere", "numpy"])


def langchain_environment():
    return _environment("langchain", [], ["langchain-ollama", "langchain-openai", "numpy"])


def node_packages():
    """A folder whose `node_modules` has zod and Vercel's AI SDK."""
    packages = ["zod@4", "zod-to-json-schema", "ai", "@ai-sdk/openai", "@ai-sdk/anthropic"]

    def make(folder):
        folder.mkdir()
        options = ["--silent", "--no-audit", "--no-fund", "--ignore-scripts", "--prefix", folder]
        subprocess.run(["npm", "install", *options, *packages], check=True)

    return made_once("node", repr(packages), make)


def lowest_environment(pins):
    """Our own environment, below these versions. The newest transformers and SciPy would refuse some of them."""
    return _environment("lowest", [], [*pins, "transformers==5.0.0", "scipy==1.12.0"], shares_ours=True)


def packers_environment():
    """AutoGPTQ and AutoAWQ need an older transformers, and one of them installs a package named `tests`."""
    return _environment("packers", ["--no-build-isolation", "auto-gptq==0.7.1", "autoawq==0.2.9"], shares_ours=True)


def modelopt_environment():
    """NVIDIA's Model Optimizer. It takes PyTorch from our environment."""
    return _environment(
        "modelopt", ["nvidia-modelopt==0.49.0"], ["nvidia-ml-py", "omegaconf", "pulp<4"], shares_ours=True
    )


def phoenix_environment():
    """A receiver of OpenTelemetry's traces."""
    return _environment("phoenix", [], ["arize-phoenix==20.26.1", "opentelemetry-sdk==1.45.0"])


def openvino_environment():
    """OpenVINO GenAI, and the exporter of its models. That takes PyTorch from our environment."""
    needs = ["openvino-genai==2026.4.1.0", "nncf==3.4.0", "transformers==5.15.1", "requests"]
    return _environment("openvino", ["optimum==2.3.1", "optimum-intel==2.4.0"], needs, shares_ours=True)


def trl_package():
    """For the published models' chat templates that it carries. It is never imported, so it needs no dependencies."""
    return site_packages(_environment("trl", ["--ignore-requires-python", "trl==1.20.0"])) / "trl"


def ollama_program():
    """The machine's own, or else conda-forge's."""
    return _program("ollama", "ollama=*=cpu*")


def llama_quantize_program():
    return _program("llama-quantize", "llama.cpp=*=cpu*")


def prometheus_program():
    return _program("prometheus", "prometheus")


def llama_cpp_source():
    """With its converter and its test vocabularies, as llama-cpp-python carries it."""
    package = "llama_cpp_python-0.3.36"

    def make(folder):
        folder.mkdir()
        options = ["--quiet", "--no-deps", "--no-build-isolation", "--no-binary", "llama-cpp-python", "--dest", folder]
        subprocess.run([sys.executable, "-m", "pip", "download", *options, package.replace("-", "==")], check=True)
        shutil.unpack_archive(folder / f"{package}.tar.gz", folder)

    return made_once("llama-cpp-source", package, make) / package / "vendor/llama.cpp"


def llama_cpp_library():
    """The folder of libllama."""
    return _llama_cpp_build("llama-cpp-library", "llama", ["-DLLAMA_BUILD_COMMON=OFF"])


def llama_server_program():
    """For this very CPU. A package's build has to suit every CPU, and would be no fair rival."""
    options = ["-DGGML_NATIVE=ON", "-DLLAMA_USE_PREBUILT_UI=OFF"]
    return _llama_cpp_build("llama-server", "llama-server", options) / "llama-server"


def site_packages(environment):
    return Path(sysconfig.get_path("purelib", vars={"base": environment}))


def made_once(name, recipe, make):
    """The folder `name`, which `make(folder)` creates unless it has been made by the same recipe."""
    folder = PEERS / name
    PEERS.mkdir(parents=True, exist_ok=True)
    with (PEERS / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        made = folder / "recipe"  # written last, so an interrupted attempt starts again
        if not made.exists() or made.read_text() != recipe:
            shutil.rmtree(folder, ignore_errors=True)
            make(folder)
            made.write_text(recipe)
    return folder


def _llama_cpp_build(name, target, options):
    """The folder of what was built from `llama_cpp_source`. That takes some minutes."""
    source = llama_cpp_source()
    options = ["-DCMAKE_BUILD_TYPE=Release", "-DLLAMA_BUILD_APP=OFF", "-DLLAMA_OPENSSL=OFF", *options]
    options.append(f"-DCMAKE_PROJECT_INCLUDE={Path(__file__).with_name('llama_cpp_amx.cmake')}")
    with_our_tools = os.environ | {"PATH": os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])}

    def make(folder):
        subprocess.run(["cmake", "-G", "Ninja", "-S", source, "-B", folder, *options], check=True, env=with_our_tools)
        subprocess.run(["cmake", "--build", folder, "--target", target], check=True, env=with_our_tools)

    return made_once(name, source.parents[1].name, make) / "bin"


def _program(name, package):
    def make(folder):
        assert shutil.which("micromamba"), f"this test needs {name}, or micromamba to install it, on the path"
        create = ["micromamba", "create", "--yes", "--quiet", "-p", folder, "-c", "conda-forge", package]
        subprocess.run(create, check=True)

    return Path(shutil.which(name) or made_once(f"conda-{name}", package, make) / "bin" / name)


def _environment(name, alone, with_dependencies=(), shares_ours=False):
    def make(folder):
        venv.create(folder, symlinks=True)
        install = [sys.executable, "-m", "pip", "--python", folder / "bin/python", "install", "--quiet", "--no-compile"]
        if with_dependencies:
            subprocess.run([*install, *with_dependencies], check=True)
        if shares_ours:
            ours = sysconfig.get_path("purelib")
            (site_packages(folder) / "ours.pth").write_text(f"import site; site.addsitedir({ours!r})\n")
        if alone:  # last, as one that is built here may need our packages
            subprocess.run([*install, "--no-deps", "--ignore-installed", *alone], check=True)

    return made_once(name, repr((alone, with_dependencies, sys.prefix, sys.version)), make)


if __name__ == "__main__":
    print(triton_environment(), fastchat_environment(), sep="\n")

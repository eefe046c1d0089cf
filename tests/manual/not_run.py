"""The manual's commands that its test leaves out, each by its first words."""

NOT_RUN = {
    "needs a GPU": ["CUDA_VISIBLE_DEVICES=4,5,6,7 headrace serve", "make test-gpu", "make gpu-wheels"],
    "needs several sockets": ["numactl"],
    "needs Docker": ["docker build", "docker run", "docker kill"],
    "needs a cluster": ["kubectl create", "kubectl apply"],
    "starts a Ray whose defaults contact other hosts; tests/cluster deploys the application": ["serve run"],
    "changes the machine, as root; tests/deploy runs the unit's commands": [
        "python3 -m venv /opt/headrace",
        "useradd",
        "install -D",
        "echo 'model: HuggingFaceTB/SmolLM2-135M-Instruct' > /etc/",
        "cp deploy/headrace.service",
    ],
    "needs Triton's own installation; tests/protocols/triton runs the back end in the real server": [
        "mv /opt/tritonserver",
        "tritonserver",
    ],
    "builds, installs or tests this very checkout": [
        "make serve",
        "make test",
        "make lint",
        "pip install",
        "python3 -m pip install",
    ],
    "downloads a large model": ["headrace pull hf.co/unsloth", "headrace pull qwen3:0.6b"],
    "is another project's program, which the tests do not install": ["vllm", "ANTHROPIC_BASE_URL=", "OPENAI_API_BASE="],
    "needs a task's data; tests/protocols/openai/test_lm_eval.py runs it on a task of its own": ["lm_eval"],
    "is a long benchmark": [
        "python -m benchmarks.",
        "python benchmarks/",
    ],
}


def reason_not_to_run(command):
    return next((reason for reason, starts in NOT_RUN.items() if command.startswith(tuple(starts))), None)

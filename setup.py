from pathlib import Path

from setuptools import find_packages, setup

WORKERS = {
    "generation_server": "GenerationServer",
    "gserver_manager": "GServerManager",
    "model_worker": "ModelWorker",
    "master_worker": "MasterWorker",
    "rollout_worker": "RolloutWorker",
}
EXTRAS = {
    "data": ["datasets>=4.0", "pyarrow>=15"],
    "guidance": ["llguidance>=1.0"],
    "lora": ["peft>=0.18"],
    "math": ["math-verify>=0.8"],
    "ray": ["ray>=2.44"],
    "tensorboard": ["tensorboard>=2.18"],
    "vision": ["pillow>=10"],
    "wandb": ["wandb>=0.19"],
}

setup(
    name="realsys",
    version="0.1.0",
    description="Asynchronous reinforcement learning for language models, on a ZeroMQ worker-control framework",
    long_description=(Path(__file__).parent / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="MIT",
    python_requires=">=3.11",
    # workers/ is installed under another name, so that a user's own workers.py can't shadow it.
    packages=[*find_packages(include=["realsys", "realsys.*"]), "realsys_workers"],
    package_dir={"realsys": "realsys", "realsys_workers": "workers"},
    package_data={"realsys": ["py.typed", "models/kernels/*.[ch]", "report/page/*", "starter/*"]},
    install_requires=[
        "aiohttp>=3.10,<4",
        "huggingface_hub>=1.0",
        "msgpack>=1.0,<2",
        "numpy>=1.26",
        "psutil>=6.0",
        "pydantic>=2.8,<3",
        "pyyaml>=6.0",
        "pyzmq>=26",
        "redis>=5.0.1",
        "rich>=13",
        "safetensors>=0.4.3",
        "torch>=2.6,<3",
        "transformers>=5.0,<6",
        "xxhash>=3.0",
    ],
    extras_require={
        **EXTRAS,
        "dev": [
            *(package for extra in EXTRAS.values() for package in extra),
            "mypy",
            "openai",
            "pytest",
            "pytest-timeout",
            "pytest-xdist>=3.8",
            "ruff",
            "trl",
            "types-psutil",
            "types-PyYAML",
        ],
    },
    entry_points={
        "console_scripts": ["realsys = realsys.cli:main"],
        "realsys.workers": [f"{name} = realsys_workers.{name}:{cls}" for name, cls in WORKERS.items()],
    },
)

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
    "data": ["datasets>=4.7", "pyarrow>=21"],
    "guidance": ["llguidance>=1.0"],
    "lora": ["peft>=0.20"],
    "math": ["math-verify>=0.8"],
    "openenv": ["openenv>=0.10"],
    "ray": ["ray>=2.44"],
    "reasoning_gym": ["reasoning-gym>=0.1.25"],
    "tensorboard": ["tensorboard>=2.18"],
    # 0.4 has dropped the classic API, in which most environments are written, and can't be installed beside openenv.
    "verifiers": ["verifiers>=0.3.1,<0.4"],
    "vision": ["pillow>=10"],
    "wandb": ["wandb>=0.27"],  # before, the upload at a run's end has no deadline
}

setup(
    name="realsys",
    version="0.1.0",
    description="Asynchronous reinforcement learning for language models, on a ZeroMQ worker-control framework",
    long_description=(Path(__file__).parent / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="MIT",
    python_requires=">=3.11",
    keywords=["reinforcement learning", "language models", "post-training", "GRPO", "asynchronous", "ZeroMQ"],
    classifiers=[
        "Development Status :: 3 - Alpha",
        "Intended Audience :: Developers",
        "Intended Audience :: Science/Research",
        "Operating System :: POSIX :: Linux",
        "Programming Language :: Python :: 3 :: Only",
        "Programming Language :: Python :: 3.11",
        "Programming Language :: Python :: 3.15",
        "Topic :: Scientific/Engineering :: Artificial Intelligence",
        "Topic :: System :: Distributed Computing",
        "Typing :: Typed",
    ],
    # workers/ is installed under another name, so that a user's own workers.py can't shadow it.
    packages=[*find_packages(include=["realsys", "realsys.*"]), "realsys_workers"],
    package_dir={"realsys": "realsys", "realsys_workers": "workers"},
    package_data={"realsys": ["py.typed", "models/cpu/*.[ch]", "report/page/*", "starter/*"]},
    # Each lower bound is a release that `tests/packaging/matrix.py lowest` installs and tests.
    install_requires=[
        "aiohttp>=3.10,<4",
        "huggingface_hub>=1.31",
        "jsonschema>=4.18,<5",
        "msgpack>=1.0.5,<2",
        "numpy>=1.26",
        "psutil>=6.0",
        "pydantic>=2.10,<3",
        "pyyaml>=6.0.1",
        "pyzmq>=26",
        "redis>=5.0.1",
        "rich>=13",
        "safetensors>=0.8",
        "torch>=2.9,<3",  # before, gloo adds where it should average, and sharded ranks get wrong gradients
        "transformers>=5.18,<6",  # before, SmolVLM's image processor needs torchvision
        "xxhash>=3.2",
    ],
    extras_require={
        **EXTRAS,
        "dev": [
            *(package for name, extra in EXTRAS.items() if name not in ("ray", "verifiers") for package in extra),
            *(f"{package}; python_version < '3.15'" for package in EXTRAS["ray"]),  # Ray has no later wheels
            *(f"{package}; python_version < '3.14'" for package in EXTRAS["verifiers"]),  # its own limit
            "anthropic",
            "mypy",
            "openai",
            "pytest",
            "pytest-timeout",
            "pytest-xdist>=3.8",
            "ruff",
            "selenium>=4.20",
            "setuptools>=70.1",  # the tests build a wheel with it
            "triton; sys_platform == 'linux'",  # for the kernels' tests; torch's CPU build lacks it
            "trl>=1.20",
            "types-psutil",
            "types-PyYAML",
        ],
    },
    entry_points={
        "console_scripts": ["realsys = realsys.cli:main"],
        "realsys.workers": [f"{name} = realsys_workers.{name}:{cls}" for name, cls in WORKERS.items()],
    },
)

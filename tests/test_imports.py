"""Which way imports point, and what is public. The source is read and not run."""

import ast
import collections
import functools
import graphlib
import re
from pathlib import Path

import realsys

ROOT = Path(__file__).resolve().parent.parent

# From the bottom up. A part imports only from the lines before its own, also inside functions and for annotations.
FRAMEWORK = [  # it knows nothing of RL
    ["limits", "masking", "snapshot", "timeouts"],
    ["errors"],
    ["addresses", "background", "loading", "manifest", "validation"],
    ["name_resolve"],
    ["launch"],
    ["control"],
    ["run_worker"],
]
RL = [
    ["chat", "config", "distributed", "profiling", "protocol", "terminal"],
    ["dispatch", "models", "peer_calls"],
    ["data", "memory", "weights"],
    ["clients", "rewards", "runs.folder", "serving"],
    ["rollout", "serving.backends"],
    ["environments", "training"],
    ["runs"],
    ["report"],
]
PROGRAMS = [["cli", "workers"], ["__init__", "__main__"]]
HEIGHT = {part: height for height, parts in enumerate(FRAMEWORK + RL + PROGRAMS) for part in parts}
DATA = {"starter"}  # files that are copied for users, and never imported

_CALLS = """agroup_request arequest controller_is_alive controller_request group_request group_submit pool post_to
    request submit submit_to watch worker_names"""
_CONTROLLER = f"{_CALLS} call_soon close gpus name_store scale scratch_folder start status stop supervisor wait"
_WORKER = "configure peers poll reconfigure stopping teardown wake worker_index worker_name worker_process"
_WORKFLOW_ENGINE = """aencode agenerate can_guide chat_template gconfig host images keep_for_rewards max_agents
    messages models prompt_ids render timeout_paused tokenizer tools"""
# A name that is added here is a promise. None stands for what is not a class.
PUBLIC = {
    "AsyncWorker": _WORKER,
    "Controller": _CONTROLLER,
    "Conversation": "episode reply",
    "Episode": """add_rewards advantage environment is_truncated messages metrics prompt_messages reward row samples
        source""",
    "GroupError": "errors results",
    "LLMClient": """agenerate ainit_weight_update_group aset_version aupdate_weights_from_disk
        aupdate_weights_from_distributed close get_healthy_servers get_version select_server
        wait_until_servers_ready""",
    "LLMRequest": "gconfig image_data input_ids return_sampling_mask rid routing_from seed",
    "LLMResponse": """input_images input_tokens latency output_logprobs output_tokens output_versions routing
        sampling_mask stop_reason ttft""",
    "Poll": "BUSY DONE IDLE",
    "RayController": _CONTROLLER,
    "RealsysError": "",
    "RemoteError": "message traceback type_name worker",
    "RequestTimeout": "",
    "RolloutEngine": f"""{_WORKFLOW_ENGINE} destroy get_capacity get_version pause prepare_batch resume
        rollout_batch set_version submit update_weights wait""",
    "Sample": """from_response images logprobs loss_mask output_ids per_token prompt_ids routing shaping stop_reason
        text turn_lengths versions""",
    "Sampling": """frequency_penalty ignore_eos is_shaped json_schema max_new_tokens min_new_tokens min_p model_config
        penalises presence_penalty regex repetition_penalty stop stop_token_ids temperature top_k top_p truncates""",
    "TRLClient": """close close_communicator generate init_communicator reset_prefix_cache update_model_params
        update_named_param""",
    "Worker": _WORKER,
    "WorkerDied": "",
    "WorkerFailed": "reason worker",
    "WorkerGroup": """backoff code config count cpus env external gpus max_restarts name on_failure resources
        shares_gpus_with stable_after stop_timeout together worker worker_config worker_env""",
    "WorkerState": "COMPLETED ERROR INTERRUPTED LOST PAUSED READY RUNNING ended",
    **dict.fromkeys(["WORKER_TYPES", "command", "load_worker", "name_resolve", "train"]),
    **dict.fromkeys(["make_client", "make_control", "make_controller", "make_server"]),
}
HOMES = {name: f"realsys.{module}" for module, names in realsys._HOMES.items() for name in names}


@functools.cache
def sources():
    found = {}
    for folder, package in (("realsys", "realsys"), ("workers", "realsys_workers")):
        for path in (ROOT / folder).rglob("*.py"):
            module = ".".join([package, *path.relative_to(ROOT / folder).with_suffix("").parts])
            if part_of(module) not in DATA:
                found[module] = path
    return found


@functools.cache
def tree_of(module):
    path = sources().get(module) or sources().get(f"{module}.__init__")
    return path and ast.parse(path.read_bytes())


def part_of(name):
    """Of a dotted name. None for what is not ours, and for a bare `realsys`, which loads nothing."""
    match name.split("."):
        case ["realsys_workers", *_]:
            return "workers"
        case ["realsys", package, part, *_] if f"{package}.{part}" in HEIGHT:
            return f"{package}.{part}"
        case ["realsys", part, *_]:
            return part_of(HOMES[part]) if part in HOMES else part


@functools.cache
def imports(module):
    names = []
    for node in ast.walk(tree_of(module)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    return names


def members(module, name):
    """The public methods and attributes of a class, with those of our own classes that it derives from."""
    if not (tree := tree_of(module)):
        return None
    found = next((node for node in tree.body if isinstance(node, ast.ClassDef) and node.name == name), None)
    if found is None:
        homes = [each.rpartition(".")[0] for each in imports(module) if each.endswith(f".{name}")]
        return members(homes[0], name) if homes else None
    names = {node.name for node in found.body if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)}
    for node in found.body:
        if isinstance(node, ast.Assign | ast.AnnAssign):
            names |= {target.id for target in (node.targets if isinstance(node, ast.Assign) else [node.target])}
    for node in ast.walk(found):
        match node:
            case ast.Attribute(value=ast.Name("self"), ctx=ast.Store()):
                names.add(node.attr)
    for base in found.bases:
        names |= members(module, ast.unparse(base)) or set()
    return {each for each in names if not each.startswith("_")}


def test_every_part_has_its_place():
    assert set(map(part_of, sources())) <= HEIGHT.keys()


def test_imports_point_down():
    wrong = [
        f"{module} imports {name}"
        for module in sources()
        for name in imports(module)
        if part_of(name) not in (None, part_of(module)) and HEIGHT[part_of(name)] >= HEIGHT[part_of(module)]
    ]
    assert not wrong


def module_of(name):
    """The module that a dotted name is in, or None if it is not ours."""
    while name:
        for module in (name, f"{name}.__init__"):
            if module in sources():
                return module
        name = name.rpartition(".")[0]
    return None


def annotation_imports(module):
    blocks = [x for x in tree_of(module).body if isinstance(x, ast.If) and ast.unparse(x.test) == "TYPE_CHECKING"]
    nodes = [node for block in blocks for node in block.body if isinstance(node, ast.ImportFrom)]
    return collections.Counter(f"{node.module}.{alias.name}" for node in nodes for alias in node.names)


def test_no_import_goes_in_a_circle():
    """Imports inside functions count too. Only an annotation may point back, as from a part to its owner."""
    executed = {module: collections.Counter(imports(module)) - annotation_imports(module) for module in sources()}
    graph = {module: set(map(module_of, names)) - {None, module} for module, names in executed.items()}
    assert "realsys.dispatch.gate" in graph["realsys.dispatch.dispatcher"]
    graphlib.TopologicalSorter(graph).prepare()  # its CycleError lists the circle


def type_names(module):
    """The classes and aliases that a module defines. An alias is an assignment to a name in CamelCase."""
    for node in tree_of(module).body:
        match node:
            case ast.ClassDef(name=name):
                yield name
            case ast.Assign(targets=[ast.Name(name)]) if re.match("_?[A-Z].*[a-z]", name):
                yield name


def test_no_type_name_has_two_meanings():
    homes = collections.defaultdict(list)
    for module in sources():
        for name in type_names(module):
            homes[name].append(module)
    assert homes["Lease"] == ["realsys.dispatch.gate"] and homes["News"] == ["realsys.protocol"]
    assert not {name: modules for name, modules in homes.items() if len(modules) > 1}


@functools.cache
def global_names(module):
    names, nodes = set(), list(tree_of(module).body)
    while nodes:
        match node := nodes.pop():
            case ast.ClassDef() | ast.FunctionDef() | ast.AsyncFunctionDef():
                names.add(node.name)
            case ast.alias():
                names.add(node.asname or node.name.partition(".")[0])
            case ast.Name(ctx=ast.Store()):
                names.add(node.id)
            case _:
                nodes += ast.iter_child_nodes(node)
    return names


def exists(name):
    """Whether a dotted name is a module of ours, or starts with one of a module's global names."""
    module = module_of(name)
    member = name.removeprefix(module.removesuffix(".__init__")).lstrip(".").partition(".")[0]
    return not member or member.startswith("__") or member in global_names(module) or name.split(".")[1] in DATA


def dotted_names(text):
    for module, names in re.findall(r"from (realsys[\w.]*) import (\([^)]*\)|[\w, ]+)", text):
        yield from (f"{module}.{each.split()[0]}" for each in names.strip("()").split(",") if each.strip())
    for name in re.findall(r"(?<![\w./-])realsys(?:_workers)?(?:\.\w+)+(?::\w+)?", text):
        yield name.replace(":", ".")


def test_the_names_in_scripts_and_strings_exist():
    """Benchmarks and slow tests seldom run, and no linter reads an inline script, so a rename could break them."""
    assert exists("realsys.dispatch.gate.Gate.may_take") and not exists("realsys.dispatch.gate" + ".Missing")
    folders = ("benchmarks", "docs", "examples", "realsys", "tests", "workers")
    paths = [path for folder in folders for path in (ROOT / folder).rglob("*") if path.suffix in (".py", ".md")]
    found = {(name, path) for path in paths for name in dotted_names(path.read_text())}
    found = {(name, path) for name, path in found if name != "realsys.workers"}  # a group of entry points
    assert len(found) > 1000
    assert not sorted(f"{path.relative_to(ROOT)}: {name}" for name, path in found if not exists(name))


def test_the_framework_uses_no_library_of_rl():
    """Torch is allowed for decoding a tensor. `test_the_framework_imports_nothing_heavy` holds that to be late."""
    framework = [module for module in sources() if HEIGHT[part_of(module)] < len(FRAMEWORK)]
    libraries = {name.partition(".")[0] for module in framework for name in imports(module)}
    assert not libraries & {"aiohttp", "datasets", "peft", "safetensors", "transformers"}


def private_uses(tree):
    """Private names that are imported, or reached on anything but `self`; and the control layer's own on `self`."""
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(value=ast.Name("self"), attr=name) if not name.startswith("_realsys"):
                pass
            case ast.Attribute(attr=name) | ast.alias(name=name) if name.startswith("_") and not name.endswith("__"):
                yield ast.unparse(node)


def test_the_workers_use_nothing_private_of_other_packages():
    sample = ast.parse("from a import _b\nself._own\nself.peers._send\nself._realsys_runtime")
    assert sorted(private_uses(sample)) == ["_b", "self._realsys_runtime", "self.peers._send"]
    workers = [module for module in sources() if part_of(module) == "workers"]
    assert len(workers) >= 5
    assert not [f"{module}: {use}" for module in workers for use in private_uses(tree_of(module))]


def test_the_public_names_are_the_promised_ones():
    assert sorted(realsys.__all__) == sorted(PUBLIC) == sorted([*HOMES, "name_resolve"])
    for name, promised in PUBLIC.items():
        found = members(HOMES.get(name, ""), name)
        assert found == (None if promised is None else set(promised.split())), name


def test_a_worker_s_process_has_the_promised_names():
    promised = "address defer_signals fail host report_progress secret state"
    assert members("realsys.control.worker", "WorkerProcess") == set(promised.split())


def test_built_in_workflows_use_only_the_public_engine():
    def is_private(name):
        return name.startswith("_") and not name.startswith("__") and name != "_asdict"  # a NamedTuple's is public

    assert members("realsys.rollout.episode", "WorkflowEngine") == set(_WORKFLOW_ENGINE.split())
    prefixes = ("realsys.rollout.workflows.", "realsys.rollout.proxy.", "realsys.rollout.conversation")
    modules = [module for module in sources() if module.startswith(prefixes)]
    private = [
        f"{module}: {ast.unparse(node)}"
        for module in modules
        for node in ast.walk(tree_of(module))
        if isinstance(node, ast.Attribute) and is_private(node.attr) and ast.unparse(node.value) != "self"
    ]
    assert len(modules) > 5 and not private


def test_the_name_store_s_names_are_the_promised_ones():
    errors = ["NameExistsError", "NameNotFoundError", "NameStoreError"]
    assert sorted(realsys.name_resolve.__all__) == sorted([*errors, "NameStore", "open_store"])
    methods = "add add_subentry clear_subtree close delete find_subtree get get_subtree wait watch_names"
    assert members("realsys.name_resolve", "NameStore") == set(methods.split())

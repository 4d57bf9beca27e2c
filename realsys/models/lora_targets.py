"""What `trainer.lora.target_modules` selects. The memory plan asks here too, so this file imports no torch."""

from collections.abc import Collection

_FUSED = ".gate_up_proj"


def selected(layers: Collection[str], parameters: Collection[str], wanted: list[str]) -> dict[str, list[str]]:
    """For each entry of `wanted`, what it selects among linear `layers` and experts' or routers' `parameters`.

    As in peft, `gate_proj` and `up_proj` together select the experts' `gate_up_proj`, and `gate` the router's weight.
    """
    found = {
        end: [name for name in (*layers, *parameters) if _matches(name.removesuffix(".weight"), end)] for end in wanted
    }
    for name in (name for name in parameters if name.endswith(_FUSED)):
        halves = (name.removesuffix(_FUSED) + half for half in (".gate_proj", ".up_proj"))
        gates, ups = ([end for end in wanted if _matches(half, end)] for half in halves)
        for end in gates + ups if gates and ups else ():
            found[end].append(name)
    return found


def rank_multiple(parameter: str) -> int:
    """The experts' `gate_up_proj` is two projections, so as in peft it gets twice the rank, at the same scale."""
    return 2 if parameter.endswith(_FUSED) else 1


def _matches(name: str, end: str) -> bool:
    return end == "all-linear" or f".{name}".endswith(f".{end}")

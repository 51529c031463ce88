"""Making the weights of several checkpoints comparable, whatever format each is in."""

from collections import defaultdict
from typing import Any

import torch

from ckptd_client.conversion.contents import Contents
from ckptd_client.conversion.publishing import adapter_weights, is_adapter, published


def aligned_weights(inputs: list[Contents]) -> list[dict[str, Any]]:
    found = [each.weights for each in inputs]
    if any(each.keys() != found[0].keys() for each in found):
        are_adapters = all(map(is_adapter, inputs))
        found = [adapter_weights(e) if are_adapters else published(e, e.weights) for e in inputs]
    return with_ties(found)


def with_ties(found: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Give each the names that it left out, where another shows them to be tied."""
    groups: defaultdict[int, list[str]] = defaultdict(list)
    for weights in found:
        for name, value in weights.items():
            if isinstance(value, torch.Tensor):
                groups[id(value)].append(name)
    found = list(map(dict, found))
    for names in (names for names in groups.values() if len(names) > 1):
        for weights in found:
            if present := [weights[name] for name in names if name in weights]:
                weights.update({name: present[0] for name in names if name not in weights})
    return found

"""Runs a Hugging Face causal model over dialogues of uneven length, and keeps what it has read of each.

The network is given the real tokens alone, end to end, so no work is spent on padding. Only attention needs them by
dialogue, so attention is done here, in a key-value cache where each dialogue has a length of its own.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from flipdial.models.packing import PrefixTree

ATTENTION = "flipdial"
SPARE_SLOTS = 32


def attach(network: Any) -> None:
    """Have the network's layers leave their attention to the context that calls them."""
    from transformers import AttentionInterface

    def attend(
        layer: Any, queries: Tensor, keys: Tensor, values: Tensor, *_: Any, **options: Any
    ) -> tuple[Tensor, None]:
        return options["context"].attend(layer.layer_idx, queries, keys, values, options.get("scaling")), None

    AttentionInterface.register(ATTENTION, attend)
    network.set_attn_implementation(ATTENTION)


class Context:
    """length: (dialogues,), how many tokens count as read. What lies beyond is overwritten by the next read."""

    def __init__(self, network: Any, length: Tensor, kept: dict[Any, Tensor] | None = None) -> None:
        self.network, self.length, self.kept = network, length, kept or {}

    def branch(self, dialogues: Tensor, length: Tensor) -> "Context":
        """A copy of these dialogues, as they stood at that length."""
        slots = int(length.max())
        return Context(self.network, length, {name: part[dialogues, :slots] for name, part in self.kept.items()})

    def read(self, embedded: Tensor, real: Tensor, tree: PrefixTree | None = None) -> Tensor:
        """The states of the tokens that come next. embedded: (dialogues, tokens, width). real: (dialogues, tokens).

        A token sees what has been read, and the tokens before it or, in a tree, its ancestors. A tree is not kept.
        """
        self._real = real
        self._row, self._column = real.nonzero(as_tuple=True)
        start = self.length[self._row]
        self._slot = start + self._column
        self._slots = (int(self.length.max()) if self.kept else 0) + real.shape[1]
        self._mask = self._visible() if self.kept and not tree else None
        self._lineage = self._lineage_in(tree) if tree else None
        output = self.network.base_model(
            inputs_embeds=self._flat(embedded)[None],
            position_ids=(start + tree.depths[real] if tree else self._slot)[None],
            use_cache=False,
            context=self,
        )
        return self._by_dialogue(output.last_hidden_state[0])

    def advance(self) -> None:
        """Count the last read, whose real tokens came first."""
        self.length = self.length + self._real.sum(dim=1)

    def keep(self, name: Any, values: Tensor) -> None:
        """Keep values, (dialogues, tokens, ...), for the tokens of the last read."""
        self._stored(name, self._flat(values))

    def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, scale: float | None) -> Tensor:
        """queries, keys, values: (1, heads, real tokens, size). Returns (1, real tokens, heads, size)."""
        if self._lineage:
            flat = (part[0].transpose(0, 1) for part in (queries * (scale or queries.shape[3] ** -0.5), keys, values))
            return self._attend_in_tree(layer, *flat)[None]
        attention = partial(scaled_dot_product_attention, scale=scale, enable_gqa=True)
        if self._mask is None and queries.is_cpu and torch.is_grad_enabled():
            # Training needs no cache, and a CPU is fastest at one dialogue at a time, in float32.
            sizes = self._real.sum(dim=1).tolist()
            each = zip(*(part.float().split(sizes, dim=2) for part in (queries, keys, values)), strict=True)
            with torch.autocast("cpu", enabled=False):
                return torch.cat([attention(q, k, v, is_causal=True).transpose(1, 2) for q, k, v in each], dim=1)
        by_dialogue = (
            self._by_dialogue(queries[0].transpose(0, 1)),
            self._stored(("keys", layer), keys[0].transpose(0, 1)),
            self._stored(("values", layer), values[0].transpose(0, 1)),
        )
        queries, keys, values = (part.transpose(1, 2) for part in by_dialogue)
        attended = attention(queries, keys, values, self._mask, is_causal=self._mask is None)
        return self._flat(attended.transpose(1, 2))[None]

    def _attend_in_tree(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """All are (nodes, heads, size). A node's few ancestors are listed, where a mask would be mostly empty."""
        assert self._lineage
        node, depth, ancestor = self._lineage
        (nodes, heads, size), shared, slots = queries.shape, keys.shape[1], int(self.length.max())
        read_keys, read_values = (self.kept[name, layer][:, :slots].transpose(1, 2) for name in ("keys", "values"))

        # Query heads that share their keys are laid end to end: (dialogues, key heads, group × nodes, size).
        grouped = self._by_dialogue(queries).transpose(1, 2).reshape(len(self.length), shared, -1, size)
        unread = torch.where(torch.arange(slots, device=node.device) < self.length[:, None], 0.0, -torch.inf)
        of_read = (grouped @ read_keys.mT).add_(unread[:, None, None])
        pairs = (
            queries.index_select(0, node).view(len(node), shared, -1, size) * keys.index_select(0, ancestor)[:, :, None]
        )
        of_own = queries.new_full((nodes, heads, int(depth.max()) + 1), -torch.inf)
        of_own[node, :, depth] = pairs.sum(dim=3).flatten(1)

        def by_node(values: Tensor) -> Tensor:
            return values.view(len(values), heads, -1, values.shape[3])[self._row, :, self._column]

        # What has been read gets a softmax of its own, and then joins the ancestors' as one score: its log-sum-exp.
        shares = of_read.softmax(dim=3)
        read_total = by_node(of_read.amax(dim=3, keepdim=True) - shares.amax(dim=3, keepdim=True).log())
        of_own = torch.cat([of_own, read_total], dim=2).softmax(dim=2)
        own = of_own[node, :, depth].view(len(node), shared, -1, 1) * values.index_select(0, ancestor)[:, :, None]
        return (by_node(shares @ read_values) * of_own[..., -1:]).index_add_(0, node, own.flatten(1, 2))

    def _lineage_in(self, tree: PrefixTree) -> tuple[Tensor, Tensor, Tensor]:
        """Each pair of a node and an ancestor or itself, counted among the real tokens: node, depth, ancestor."""
        depths = torch.arange(tree.paths.shape[2], device=self._row.device)
        node, depth = (depths <= self._flat(tree.depths)[:, None]).nonzero(as_tuple=True)
        return node, depth, node - self._column[node] + self._flat(tree.paths)[node, depth]

    def _visible(self) -> Tensor:
        """The attention mask, (dialogues, 1, tokens, slots)."""
        tokens, device = self._real.shape[1], self._real.device
        offset = (torch.arange(self._slots, device=device) - self.length[:, None])[:, None]
        return torch.where((offset <= torch.arange(tokens, device=device)[:, None])[:, None], 0.0, -torch.inf)

    def _flat(self, values: Tensor) -> Tensor:
        return values.flatten(0, 1).index_select(0, self._row * self._real.shape[1] + self._column)

    def _by_dialogue(self, flat: Tensor) -> Tensor:
        return flat.new_zeros(*self._real.shape, *flat.shape[1:]).index_put_((self._row, self._column), flat)

    def _stored(self, name: Any, flat: Tensor) -> Tensor:
        store = self.kept.get(name)
        if store is None:
            store = flat.new_zeros(len(self.length), self._slots, *flat.shape[1:])
        elif store.shape[1] < self._slots:
            store = pad(store, (0, 0) * (store.ndim - 2) + (0, self._slots + SPARE_SLOTS - store.shape[1]))
        self.kept[name] = store.index_put_((self._row, self._slot), flat)
        return store[:, : self._slots]

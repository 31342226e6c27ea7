"""A backward pass in Graphviz's DOT language.

Nodes are numbered, so the user's text appears only inside quoted labels.
"""

from jgradcheck.graph._inspection import BackwardPassData
from jgradcheck.graph._listing import describe_reach, describe_saved, describe_source

# Graphviz expands backslash escapes such as \N, and HTML entities, even inside quotes.
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;", "\n": "\\n", "\r": "\\n"})
_SAVED = "shape=cylinder, style=filled, fillcolor=lightblue"
_REACHED = "shape=ellipse, style=filled, fillcolor=palegreen"
_UNREACHED = "shape=ellipse, style=filled, fillcolor=salmon"


def render(backward: BackwardPassData) -> str:
    lines = [f"label={_quoted(f'Backward pass of {backward.function}')};", "node [shape=box];"]
    nodes: dict[str, str] = {}
    reads: list[tuple[str, str]] = []

    for count, value in enumerate(backward.saved):
        nodes[value.name] = f"saved{count}"
        lines.append(
            f"saved{count} [label={_quoted(value.name, *describe_saved(value))}, {_SAVED}];"
        )

    depths = [op.depth for op in backward.operators] + [0]
    for count, op in enumerate(backward.operators):
        change = depths[count + 1] - op.depth
        if change > 0:
            lines.append(f'subgraph cluster{count} {{ label="";')
        style = ", style=dashed" if op.recomputed else ""
        lines.append(f"op{count} [label={_quoted(op.type, describe_source(op))}{style}];")
        lines += ["}"] * -change
        nodes.update(dict.fromkeys(op.outputs, f"op{count}"))
        reads += [(name, f"op{count}") for name in dict.fromkeys(op.inputs)]

    for count, leaf in enumerate(backward.leaves):
        style = _REACHED if leaf.gradient else _UNREACHED
        lines.append(f"leaf{count} [label={_quoted(leaf.path, describe_reach(leaf))}, {style}];")
        reads += [(leaf.gradient, f"leaf{count}")] if leaf.gradient else []

    for name, reader in reads:
        if name not in nodes and name.startswith("d("):  # Nothing writes a cotangent.
            nodes[name] = f"cotangent{len(nodes)}"
            lines.append(f"{nodes[name]} [label={_quoted(name)}, shape=ellipse];")
        if name in nodes:
            lines.append(f"{nodes[name]} -> {reader};")
    return "\n".join(["digraph backward {", *(f"  {line}" for line in lines), "}\n"])


def _quoted(*lines: str) -> str:
    return '"' + "\n".join(filter(None, lines)).translate(_ESCAPES) + '"'

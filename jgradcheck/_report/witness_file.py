"""A witness's arguments in a `.npz` file: an array for each leaf, under its path, and no pickle.

One further entry holds JSON, with the lists, tuples and dictionaries around the arrays, and the
dtypes that NumPy's format cannot name.
"""

import json
import os
import zipfile
from typing import Any

import numpy as np

from jgradcheck._report import arrays
from jgradcheck._report.data import Witness

ARGUMENTS_IN_CODE = "report.witness.args"  # Where a witness's code takes the arguments from.
_STRUCTURE = "jgradcheck.json"  # No leaf of an argument can be confused with it in practice.
_FORMAT_VERSION = 1


def save_witness(path: os.PathLike[str], witness: Witness) -> str:
    """Write the file, and return the witness's code as it reads with that."""
    import jax

    stored, types, skeletons = dict[str, np.ndarray](), dict[str, str](), dict[str, Any]()
    for name, argument in zip(witness.names, witness.args, strict=True):

        def store(keys: Any, leaf: Any, name: str = name) -> Any:
            if not isinstance(leaf, jax.Array | np.ndarray | np.generic):
                return None if isinstance(leaf, jax.ShapeDtypeStruct) else leaf
            path = name + jax.tree_util.keystr(keys)
            stored[path], types[path] = _plain_array(leaf)
            return 0

        skeleton = jax.tree.map_with_path(store, argument)
        encoded = arrays.encode(skeleton)
        structures: list[Any] = list(map(jax.tree.structure, [skeleton, arrays.decode(encoded)]))
        if structures[0] == structures[1]:
            skeletons[name] = encoded
    structure = {"format_version": _FORMAT_VERSION, "names": witness.names}
    stored[_STRUCTURE] = np.array(json.dumps(structure | {"types": types, "plain": skeletons}))
    with zipfile.ZipFile(path, "w") as archive:  # `np.savez` cannot take every name.
        for name, array in stored.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.lib.format.write_array(entry, array, allow_pickle=False)
    templates = [name for name in witness.names if name not in skeletons]
    loading = ", ".join([repr(os.fspath(path)), *(f"{name}={name}" for name in templates)])
    code = witness.code.replace(ARGUMENTS_IN_CODE, f"jgradcheck.load_witness({loading})")
    comment = f"\n# Build {', '.join(templates)} as your script does, with any values.\n\n"
    return code.replace("\n\n", comment, 1) if templates else code


def _plain_array(leaf: Any) -> tuple[np.ndarray, str]:
    import jax

    if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        return np.asarray(jax.random.key_data(leaf)), f"key {jax.random.key_impl(leaf)}"
    array = np.asarray(leaf)
    if getattr(leaf, "weak_type", False) and not array.shape:
        return array, "weak"
    is_standard = array.dtype.isbuiltin == 1
    return array if is_standard else array.view(f"u{array.itemsize}"), array.dtype.name


def load_witness(path: str | os.PathLike[str], /, **templates: Any) -> tuple[Any, ...]:
    """The arguments that `jgradcheck watch --gradients --witness FILE` saved.

    Args:
        path: The `.npz` file.
        **templates: The file holds arrays, numbers, strings, lists, tuples and dictionaries. For
            any other argument, such as a model, pass one of the same structure under its name.
            A copy of it gets the saved arrays.
    """
    import jax

    try:
        with np.load(path, allow_pickle=False) as archive:
            stored = dict(archive)
        structure = json.loads(stored.pop(_STRUCTURE).item())
    except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile):
        raise ValueError(f"`path` ({path}) is no witness that jgradcheck saved.") from None
    if structure["format_version"] > _FORMAT_VERSION:
        raise ValueError(f"`path` ({path}) is from a later jgradcheck. Upgrade jgradcheck.")
    names, plain = structure["names"], structure["plain"]
    if unknown := [name for name in templates if name not in names]:
        raise TypeError(f"The witness has no argument `{unknown[0]}`. It has {', '.join(names)}.")
    if missing := [name for name in names if name not in plain and name not in templates]:
        raise TypeError(
            f"The file holds only the arrays of `{missing[0]}`. Pass an object of the same "
            f"structure, as in load_witness(path, {missing[0]}={missing[0]})."
        )

    def filled(name: str) -> Any:
        def fill(keys: Any, leaf: Any) -> Any:
            key = name + jax.tree_util.keystr(keys)
            return _typed(stored.pop(key), structure["types"][key]) if key in stored else leaf

        template = templates[name] if name in templates else arrays.decode(plain[name])
        return jax.tree.map_with_path(fill, template)

    arguments = tuple(map(filled, names))
    if stored:
        raise ValueError(
            f"The witness has an array {next(iter(stored))}, and the object that you passed has "
            "no such leaf. Build it as the script that was watched does."
        )
    return arguments


def _typed(array: Any, kind: str) -> Any:
    import jax

    if kind.startswith("key "):
        return jax.random.wrap_key_data(array, impl=kind.removeprefix("key "))
    return jax.device_put(array.item() if kind == "weak" else array.view(jax.numpy.dtype(kind)))

"""The index of a sharded checkpoint: which file holds each tensor."""

from pathlib import Path, PurePosixPath

from quantize_cli.checkpoint.documents import Members, read_json
from quantize_cli.checkpoint.headers import too_many_tensors_error
from quantize_cli.checkpoint.limits import MAX_INDEX_BYTES, MAX_TENSORS
from quantize_cli.errors import CheckpointError


class _Object(dict[str, object]):
    """A JSON object that remembers the values which a repeated key has replaced."""

    def __init__(self, members: Members) -> None:
        super().__init__(members)
        self.replaced = [(key, value) for key, value in members if self[key] != value]


def read_index(path: Path) -> dict[str, list[str]]:
    """The names of the tensors in each shard, by the shard's POSIX path under the index's folder."""
    document = read_json(path, limit=MAX_INDEX_BYTES, make_object=_Object)
    weight_map = document.get("weight_map") if isinstance(document, _Object) else None
    if not isinstance(weight_map, _Object) or not weight_map:
        raise CheckpointError(f"{path}: has no `weight_map` from tensor names to files; repair or replace it")
    if len(weight_map) > MAX_TENSORS:
        raise too_many_tensors_error(path)
    problems = [
        f"{path}: puts {name} in both {file} and {weight_map[name]}; remove the wrong entry"
        for name, file in weight_map.replaced
    ]
    if "weight_map" in dict(document.replaced):
        problems.append(f"{path}: has more than one `weight_map`; remove the wrong one")
    by_spelling: dict[str, list[str]] = {}
    for name, file in weight_map.items():
        if isinstance(file, str):
            by_spelling.setdefault(file, []).append(name)
        else:
            problems.append(f"{path}: the entry for {name} is not a file name; repair or replace the index")
    shards: dict[str, list[str]] = {}
    for file, names in by_spelling.items():
        if not is_inside_folder(file):
            problems.append(
                f"{path}: puts {names[0]} in {file!r}, which is not a path inside the model's folder; "
                "name shards without `..` or a leading `/`"
            )
        shards.setdefault(PurePosixPath(file).as_posix(), []).extend(names)
    if problems:
        raise CheckpointError(*problems)
    return dict(sorted(shards.items()))


def is_inside_folder(name: str) -> bool:
    path = PurePosixPath(name.replace("\\", "/"))
    return name.isprintable() and bool(path.parts) and not path.is_absolute() and ".." not in path.parts

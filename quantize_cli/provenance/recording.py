"""Writes the manifest: as a file of the output's folder, and into a header that has room for it."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path

import msgspec
import numpy as np
import xxhash

from quantize_cli.checkpoint.checkpoint import MANIFEST_NAME
from quantize_cli.checkpoint.failures import system_failures
from quantize_cli.checkpoint.headers import BATCH_TENSORS
from quantize_cli.checkpoint.layout import ManifestSlot
from quantize_cli.checkpoint.publishing import replace_file
from quantize_cli.checkpoint.tensors import TensorInfo
from quantize_cli.engine.checksums import DIGEST_BYTES, PIECE_BYTES, WriteResult, checksum_tensors
from quantize_cli.engine.runners import Runner
from quantize_cli.numerics.error_stats import ErrorFigures, ErrorStats
from quantize_cli.planning.folding import with_folded_weights
from quantize_cli.planning.plan import Decision, Plan
from quantize_cli.planning.prepared import Prepared
from quantize_cli.provenance.config_changes import find_changes
from quantize_cli.provenance.config_record import setting_checksums
from quantize_cli.provenance.derivations import AdapterRecord, Lineage, checksum_config
from quantize_cli.provenance.manifest import (
    SEAL,
    Extra,
    Layout,
    Manifest,
    TensorRecord,
    escape_name,
    is_recorded,
    list_files,
    record_file,
    record_shard,
)
from quantize_cli.provenance.origin import LONGEST_ORIGIN, record_origin
from quantize_cli.version import __version__
from quantize_cli.weights.elementwise import powers

_NEW_IN_VERSION_2 = ("adapter", "config_changes", "dropped", "inputs", "extras")
_OF_PLACES = ("places", "metadata", "verdicts")
_FIGURES_BYTES = 3 * len("123457000000000000.0,")
"""An entry's errors at their longest."""
_SPARE_BYTES = 2 * LONGEST_ORIGIN + 2048
"""For the source's and the adapter's origins, the total error, the extras, and what calibration records."""


def write_manifest(
    folder: Path,
    home: Path,
    prepared: Prepared,
    plan: Plan,
    results: Sequence[WriteResult],
    runner: Runner,
    extras: Sequence[TensorInfo],
    slot: ManifestSlot | None,
) -> None:
    """Record the finished `folder`, whose files are about to be published in the folder `home`."""
    head, entries = _describe(prepared, plan, results, runner)
    sums = checksum_tensors(runner, [(tensor, PIECE_BYTES) for tensor in extras]) if extras else []
    head.extras = [
        Extra(one.name, one.dtype, one.shape, sum_) for one, sum_ in zip(extras, sums, strict=True)
    ]
    head.source = record_origin(prepared.model, home)
    if adapter := prepared.adapter:
        head.adapter = AdapterRecord(record_origin(adapter, home), checksum_config(adapter))
    if head.inputs or head.config_changes or extras or slot:
        head.manifest_version = 2
    with system_failures(folder / MANIFEST_NAME):
        names = list(filter(is_recorded, list_files(folder)))
        if slot:
            # Such files may be renamed, split and merged, so only what they hold is recorded.
            head.metadata, entries, shards = slot.metadata, list(entries), set(slot.shard_names)
            slot.fill(folder, b"".join(_sealed(head, entries)))
        else:
            shards = {
                name for name in names if name.endswith(".safetensors")
            } - prepared.model.side_files.keys()
            head.shards = {name: record_shard(folder / name) for name in sorted(shards)}
        head.files = {escape_name(name): record_file(folder / name) for name in names if name not in shards}
        with (folder / MANIFEST_NAME).open("wb") as file:
            file.writelines(_sealed(head, entries))


def rewrite_manifest(folder: Path, manifest: Manifest) -> None:
    """Save a manifest that was read, and whose `files` and `edits` have been brought up to date."""
    files = {escape_name(name): record for name, record in manifest.files.items()}
    edits = {escape_name(name): record for name, record in manifest.edits.items()}
    head = msgspec.structs.replace(manifest, files=files, edits=edits)
    replace_file(folder / MANIFEST_NAME, _sealed(head, manifest.weights))


def manifest_room(prepared: Prepared, plan: Plan, pictures: int) -> int:
    """The most bytes that the plan's manifest can take, whatever the weights hold and wherever they lie."""
    if plan.folds:
        ones = {one.producer: powers(one.producer, np.ones(one.channels, np.float32)) for one in plan.folds}
        plan = with_folded_weights(plan, ones)
    counts = (1 + len(decision.outputs) for decision in plan.decisions)
    results = [WriteResult((2**48,) * count, bytes(DIGEST_BYTES * count), None) for count in counts]
    head, entries = _describe(prepared, plan, results, None)
    head.manifest_version = 2
    # Weights of one layout here may come to have pieces of several sizes, and so several layouts.
    layouts = 2 * len(msgspec.json.encode(head.layouts))
    figures = sum(1 + _FIGURES_BYTES * bool(decision.encoding) for decision in plan.decisions)
    checksums = pictures * len(f'"{"0" * 2 * DIGEST_BYTES}",')
    return sum(map(len, _sealed(head, entries))) + layouts + figures + checksums + _SPARE_BYTES


def _describe(
    prepared: Prepared, plan: Plan, results: Sequence[WriteResult], runner: Runner | None
) -> tuple[Manifest, Iterable[object]]:
    """What the manifest says of the weights, and its entries."""
    layouts, numbers = _number_layouts(plan, results)
    errors = [result.stats for result in results if result.stats is not None]
    lineage = Lineage(prepared, [decision.arranged for decision in plan.decisions], plan.fold_scales)
    placements = filter(None, (decision.placement for decision in plan.decisions))
    head = Manifest(
        manifest_version=1,
        qz_version=__version__,
        options=dict(plan.options),
        source=None,
        error=ErrorFigures.of(ErrorStats.total(errors)) if errors else None,
        shards={},
        files={},
        layouts=layouts,
        settings=setting_checksums(plan.config or {}),
        config_changes=list(find_changes(prepared.source.config or {}, prepared.config or {})),
        dropped=lineage.dropped,
        inputs=lineage.rows(runner),
        places={
            one.weight.name: (one.tensor, one.index if len(one.shape) > len(one.weight.shape) else None)
            for one in placements
        },
    )
    head.verdicts = plan.verdicts if head.places else ()
    return head, map(partial(_make_entry, lineage), plan.decisions, numbers, results)


def _sealed(head: Manifest, entries: Iterable[object]) -> Iterator[bytes]:
    digest = xxhash.xxh3_64()
    for line in _encode_lines(head, entries):
        digest.update(line)
        yield line
    yield SEAL % digest.hexdigest().encode()


def _number_layouts(plan: Plan, results: Sequence[WriteResult]) -> tuple[list[Layout], list[int]]:
    """The distinct layouts in the order that they appear, and the number of each weight's."""
    sorts: dict[tuple[object, ...], int] = {}
    own_sorts = plan.map_alike(
        lambda one: sorts.setdefault((one.encoding, one.arranged.dtype, one.arranged.shape), len(sorts))
    )
    known: dict[tuple[int, tuple[int, ...]], int] = {}
    layouts: list[Layout] = []
    numbers = []
    for decision, sort, result in zip(plan.decisions, own_sorts, results, strict=True):
        numbers.append(known.setdefault((sort, result.piece_bytes), len(known)))
        if len(known) > len(layouts):
            source, encoding, pieces = decision.arranged, decision.encoding, result.piece_bytes
            tensors = tuple(
                TensorRecord(spec.name[len(source.name) :], spec.dtype, spec.shape, piece_bytes)
                for spec, piece_bytes in zip(decision.outputs.values(), pieces[1:], strict=True)
            )
            scheme = str(encoding.scheme) if encoding else None
            layouts.append(Layout(scheme, source.dtype, source.shape, pieces[0], tensors))
    return layouts, numbers


def _make_entry(lineage: Lineage, decision: Decision, number: int, result: WriteResult) -> tuple[object, ...]:
    """The fields of an `Entry`, without the recipe if there is none."""
    checksums = result.digests.hex(" ", DIGEST_BYTES).split()
    source_checksum, error = checksums.pop(0), None
    if (stats := result.stats) is not None:
        worst, mean, relative = stats.max_abs_error, stats.mean_abs_error, stats.relative_error
        error = float(f"{worst:.6g}"), float(f"{mean:.6g}"), float(f"{relative:.6g}")
    weight = decision.arranged
    if weight.derivation is None:
        return weight.name, number, source_checksum, checksums, error
    fields = weight.name, number, None if weight.is_computed else source_checksum, checksums, error
    return (*fields, recipe) if (recipe := lineage.recipe(weight)) else fields


def _encode_lines(head: Manifest, entries: Iterable[object]) -> Iterator[bytes]:
    """JSON with a line for each field, input and weight, so that two manifests diff well."""
    encode = msgspec.json.Encoder().encode
    tables: dict[str, Iterable[object]] = {"inputs": head.inputs, "extras": head.extras, "weights": entries}
    absent = [*(_NEW_IN_VERSION_2 if head.manifest_version < 2 else ()), *(() if head.places else _OF_PLACES)]
    absent += (key for key in ("settings", "edits") if not getattr(head, key))
    keys = (key for key in head.__struct_fields__ if key not in absent)
    for place, key in enumerate(keys):
        yield b"%b%b: " % (b",\n" if place else b"{", encode(key))
        if key not in tables:
            yield encode(getattr(head, key))
            continue
        yield b"["
        rows, separator = map(encode, tables[key]), b"\n"
        while batch := list(islice(rows, BATCH_TENSORS)):
            yield separator + b",\n".join(batch)
            separator = b",\n"
        yield b"\n]"

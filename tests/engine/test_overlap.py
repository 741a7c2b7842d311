"""A hub model is quantized as it arrives. The mock holds bytes back until it sees work. Nothing is timed."""

import shutil
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub import constants

from benchmarks.inputs import with_tokenizer
from quantize_cli import (
    CheckpointError,
    InvalidValueError,
    Options,
    SystemFailureError,
    quantize_checkpoint,
    validate_checkpoint,
)
from quantize_cli.checkpoint.opening import open_checkpoint
from quantize_cli.engine import batches
from quantize_cli.engine.runners import ThreadRunner
from tests.support.adapters import factors, write_adapter
from tests.support.checkpoints import folder_contents, write_llama
from tests.support.mock_hub import NAME, PIECE_BYTES, mock_hub

ADDRESS = f"hf://{NAME}"
ONE_FILE = "model.safetensors"
PATIENCE_SECONDS = 120


def model(folder, shards=1):
    return write_llama(folder / "model", hidden=256, intermediate=512, vocabulary=512, shards=shards)


def weights_in(output):
    files = [output] if output.is_file() else sorted(output.glob("*.safetensors"))
    return [open_checkpoint(file).tensors.keys() for file in files], [
        data[tensor.start : tensor.stop]
        for file in files
        for data in [file.read_bytes()]
        for tensor in open_checkpoint(file).tensors.values()
    ]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda _: None)  # The library pauses between its retries.
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", PIECE_BYTES // 4)
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 2 * PATIENCE_SECONDS)
    monkeypatch.setattr(batches, "BATCH_BYTES", PIECE_BYTES // 2)
    monkeypatch.setattr(batches, "BUNDLE_BYTES", PIECE_BYTES // 2)
    with mock_hub(monkeypatch, tmp_path / "home") as hub:
        yield hub


@pytest.fixture
def work(monkeypatch):
    """The stages that have started, and the bytes of the items that have ended."""
    seen, run = SimpleNamespace(stages=[], size=0, changed=threading.Condition()), ThreadRunner.run

    def counted(item):
        def run_item():
            result = item.run()
            with seen.changed:
                seen.size += item.size
                seen.changed.notify_all()
            return result

        return SimpleNamespace(size=item.size, run=run_item)

    def run_counted(self, stage, items, **more):
        seen.stages.append(stage)
        return run(self, stage, list(map(counted, items)), **more)

    monkeypatch.setattr(ThreadRunner, "run", run_counted)
    return seen


def hold_the_end(hub, source, work, then=lambda: None):
    """Serve `source`, but its last piece only once over half is worked on. The list says whether it was."""
    files, outcomes = folder_contents(source), []
    last, total = max(name for name in files if name.endswith(".safetensors")), sum(map(len, files.values()))

    def pace(name, _start, stop):
        if name == last and stop == len(files[last]) and not outcomes:
            with work.changed:
                outcomes.append(work.changed.wait_for(lambda: work.size > 0.6 * total, PATIENCE_SECONDS))
            then()

    hub.push(files)
    hub.pace = pace
    return outcomes


def temporary_files():
    return list(Path(constants.HF_HUB_CACHE).rglob("*.incomplete"))


@pytest.mark.parametrize(
    ("shards", "name", "scheme", "has_adapter"),
    [
        (1, "out", "int4", False),
        (3, "out", "int4", False),
        (1, "out", "int4", True),
        (2, "out", "NVFP4A16", False),
        (1, "out.gguf", "Q8_0", False),
    ],
)
def test_most_work_is_done_before_the_download_ends(hub, work, tmp_path, shards, name, scheme, has_adapter):
    source = with_tokenizer(model(tmp_path, shards))
    options = Options(
        scheme=scheme, lora=write_adapter(tmp_path / "lora", factors(source)) if has_adapter else None
    )
    # This comes first, so that the mock never waits for the compiler.
    quantize_checkpoint(source, tmp_path / f"local-{name}", options)
    work.stages, work.size = [], 0
    outcomes, reports = hold_the_end(hub, source, work), []

    def progress(*report):
        reports.append((threading.current_thread(), *report))

    quantize_checkpoint(ADDRESS, tmp_path / name, options, threads=2, progress=progress)
    assert outcomes == [True] and len(work.stages) == len(set(work.stages))
    assert {report[0] for report in reports} == {threading.current_thread()}
    downloads = [report[2:] for report in reports if report[1] == "download"]
    assert downloads == sorted(downloads) and downloads[-1][0] == downloads[-1][1] == downloads[0][1]
    assert weights_in(tmp_path / name) == weights_in(tmp_path / f"local-{name}")
    assert validate_checkpoint(tmp_path / name).passed


def test_the_cache_ends_as_the_library_alone_leaves_it(hub, tmp_path):
    hub.push(folder_contents(model(tmp_path, shards=2)))
    quantize_checkpoint(ADDRESS, tmp_path / "out")
    huggingface_hub.snapshot_download(NAME, cache_dir=tmp_path / "plain")
    ours, plain = (
        Path(cache, "models--org--model") for cache in (constants.HF_HUB_CACHE, tmp_path / "plain")
    )
    assert folder_contents(ours) == folder_contents(plain)


def test_bytes_that_change_after_an_early_read_are_worked_on_again(hub, work, tmp_path):
    """A download can start over, or fill a gap late."""
    source = model(tmp_path)
    data = (source / ONE_FILE).read_bytes()
    middle = open_checkpoint(source).tensors["model.layers.0.mlp.down_proj.weight"]

    def mend():
        with temporary_files()[0].open("r+b") as file:
            file.seek(middle.start)
            file.write(data[middle.start : middle.stop])

    outcomes = hold_the_end(hub, source, work, mend)
    gapped = data[: middle.start] + bytes(middle.size) + data[middle.stop :]
    hub.push(folder_contents(source) | {ONE_FILE: gapped})
    quantize_checkpoint(ADDRESS, tmp_path / "out")
    assert outcomes == [True] and work.stages.count("quantize") == 2
    quantize_checkpoint(source, tmp_path / "local")
    assert weights_in(tmp_path / "out") == weights_in(tmp_path / "local")


def test_a_download_that_breaks_off_leaves_no_output_and_the_old_one_whole(hub, work, tmp_path):
    def break_off():
        hub.fault = lambda path: (503, b"", {})
        raise ConnectionError

    source, releases = model(tmp_path), tmp_path / "releases"
    quantize_checkpoint(source, releases / "out", Options(scheme="int8"))
    before, work.size = folder_contents(releases), 0
    outcomes = hold_the_end(hub, source, work, break_off)
    with pytest.raises(SystemFailureError, match=f"{ADDRESS}.*status 503"):
        quantize_checkpoint(ADDRESS, releases / "out", overwrite=True)
    assert outcomes == [True] and folder_contents(releases) == before and not temporary_files()
    assert "qz" not in {thread.name for thread in threading.enumerate()}


def test_an_interruption_ends_the_download_and_the_work(hub, tmp_path):
    def interrupt(_stage, done, _total):
        if done > 4 * PIECE_BYTES:
            raise KeyboardInterrupt

    hub.push(folder_contents(model(tmp_path)))
    with pytest.raises(KeyboardInterrupt):
        quantize_checkpoint(ADDRESS, tmp_path / "new" / "out", progress=interrupt)
    assert not (tmp_path / "new").exists() and not temporary_files()
    assert "qz" not in {thread.name for thread in threading.enumerate()}


def test_a_download_with_a_damaged_header_gives_no_output(hub, tmp_path):
    hub.push(files := folder_contents(model(tmp_path)))

    def damage(stage, _done, _total):
        if stage == "download":
            hub.commits[hub.branches["main"]][ONE_FILE] = b"\xff" * 8 + files[ONE_FILE][8:]

    with pytest.raises(CheckpointError, match=ONE_FILE):
        quantize_checkpoint(ADDRESS, tmp_path / "out", progress=damage)
    assert not (tmp_path / "out").exists()


def test_a_bad_weight_is_refused_and_the_download_is_kept(hub, tmp_path):
    source, name = model(tmp_path), "model.layers.0.mlp.down_proj.weight"
    with (source / ONE_FILE).open("r+b") as file:
        file.seek(open_checkpoint(source).tensors[name].start)
        file.write(np.uint16(0x7FC0).tobytes())
    hub.push(folder_contents(source))
    with pytest.raises(InvalidValueError, match=name):
        quantize_checkpoint(ADDRESS, tmp_path / "out")
    assert not (tmp_path / "out").exists()
    assert folder_contents(open_checkpoint(ADDRESS, download=False).folder) == folder_contents(source)


def test_a_disk_too_small_for_the_download_and_the_output_is_refused_before_any_work(
    hub, work, tmp_path, monkeypatch
):
    hub.push(files := folder_contents(model(tmp_path)))
    room = len(files[ONE_FILE]) + 50_000

    def disk_usage(_path):
        used = sum(file.stat().st_size for file in Path(constants.HF_HUB_CACHE).glob("*/blobs/*"))
        return SimpleNamespace(total=room, free=room - used)

    monkeypatch.setattr(shutil, "disk_usage", disk_usage)
    with pytest.raises(SystemFailureError, match=r"not enough space.*write to another disk"):
        quantize_checkpoint(ADDRESS, tmp_path / "out")
    assert work.stages == []

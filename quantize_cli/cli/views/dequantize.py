"""The summary of `dequantize`."""

from quantize_cli.cli.views import figures
from quantize_cli.cli.views.layout import Entry, entries, heading
from quantize_cli.jobs.results import DequantizeResult
from quantize_cli.wording import name_some


def dequantize_lines(result: DequantizeResult) -> list[str]:
    listed = [
        Entry("Source", [result.source]),
        Entry("Size", [figures.size_change(result.source_bytes, result.output_bytes)]),
        Entry("Tensors", [f"{result.decoded_tensors:,} decoded, {result.copied_tensors:,} copied"]),
        Entry("Left out", [name_some(result.left_out)] if result.left_out else []),
    ]
    return [*heading(f"Wrote {result.output}"), *entries(listed)]

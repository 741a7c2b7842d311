"""Take the original and the quantized model through the text side by side, solving each layer on the way."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from quantize_cli.calibration.methods.head import solve_head, solve_tied_head, solved_table
from quantize_cli.calibration.methods.hessian import LayerInputs
from quantize_cli.calibration.methods.interface import Calibrated, Encoded, Task
from quantize_cli.calibration.methods.layer import Solver, layer_of
from quantize_cli.calibration.methods.rounding import Rounding
from quantize_cli.calibration.methods.stacks import StackingSolver, stack_size
from quantize_cli.calibration.model.attention import FastAttention
from quantize_cli.calibration.model.batches import Batch, batches_of
from quantize_cli.calibration.model.block_pass import BATCH_SIZE
from quantize_cli.calibration.model.experts import SeparateExperts, routing
from quantize_cli.calibration.model.lazy_model import LazyModel
from quantize_cli.calibration.model.lockstep import Lockstep, pause, pausing_forward, replacing_forward
from quantize_cli.calibration.model.sources import read_tensor
from quantize_cli.calibration.resume_cache import FILE_BYTES
from quantize_cli.errors import CheckpointError
from quantize_cli.progress import SOLVE
from quantize_cli.weights.encoding import stored_size
from quantize_cli.weights.weight import Weight

FIRST_TOKEN_IMPORTANCE = 8.0
"""All later tokens attend to a sample's first one, whose massive activations the last blocks must cancel."""
_STATE = "last block"
_STREAM_COUNTS = ("hc_mult", "hc_count", "altup_num_inputs")
"""The settings of models that hand several hidden states from block to block."""


class SequentialPipeline:
    """Runs two passes for each batch, the original model's and then the quantized one's, a block at a time.

    `importance` may weigh a layer's tokens, given its name.
    """

    def __init__(
        self,
        task: Task,
        solve: Solver,
        importance: Callable[[str], Tensor | None] | None = None,
    ) -> None:
        self._task, self._model, self._importance = task, task.model, importance
        self._solve = StackingSolver(solve)
        self._layers = {module: one for module, one in task.model.layers.items() if one.name in task.schemes}
        self._batches = batches_of(task.samples, BATCH_SIZE, task.pictures)
        positions = [torch.arange(len(sample)) for batch in self._batches for sample in batch.tokens]
        self._by_position = torch.where(torch.cat(positions) == 0, FIRST_TOKEN_IMPORTANCE, 1.0)
        self._last_inputs: LayerInputs | None = None
        self._last_rounding: Rounding | None = None
        self._solved: set[nn.Module] = set()
        self._done_bytes, self._total_bytes = 0, sum(weight.size for weight in self._layers.values())
        self._resumed_blocks = 0
        self._is_stateless = True
        """Whether the blocks so far hand on their hidden states alone. If not, resuming must replay them."""

    def run(self) -> Calibrated:
        """Put the solution of each layer that the samples reach in the task's cache."""
        task, model, progress = self._task, self._model, self._task.progress
        experts = [one for one in model.root.modules() if isinstance(one, SeparateExperts)]
        saved = self._restore()
        progress(SOLVE, self._done_bytes, self._total_bytes)
        tied = model.tied_head if model.tied_head and model.tied_head.name in task.schemes else None
        if tied and not task.cache.has_solution(tied):
            solve_tied_head(
                task, tied, self._solve, lambda *_: progress(SOLVE, self._done_bytes, self._total_bytes)
            )
        with (
            FastAttention() if model.device.place.type == "cpu" else nullcontext(),
            model.loaded(model.outside_blocks),
            replacing_forward([*self._layers, *experts, model.head], pausing_forward),
            replacing_forward(model.blocks, _enter_block),
            closing(self._start(tied)) as runs,
        ):
            for number, block in enumerate(model.blocks):
                self._solve_until(runs, block)
                if number < self._resumed_blocks and self._is_stateless:
                    runs.resume(
                        _saved_output(saved, index, model.device.place) for index in range(len(runs.calls))
                    )
                else:
                    saved = {}
                    self._solve_block(runs, number, block)
            self._solve_until(runs, model.head)
            solved = [self._layers[module] for module in self._solved] + ([tied] if tied else [])
            if head := self._layers.get(model.head):
                solve_head(task, head, self._inputs_at(runs, model.head), self._solve)
                solved.append(head)
        progress(SOLVE, self._total_bytes, self._total_bytes)
        return Calibrated({weight.name: task.cache for weight in solved}, self._resumed_blocks)

    def _start(self, tied: Weight | None) -> Lockstep:
        """Take every pass to its first pause. The quantized model looks tokens up in the solved `tied`."""
        embedding, original = self._model.embedding, self._model.embedding.weight
        tables = [original, nn.Parameter(solved_table(self._task, tied), False) if tied else original]

        def predict(batch: Batch, side: int) -> Tensor:
            embedding.weight = tables[side]
            return self._model.predict(batch)

        runs = Lockstep([partial(predict, batch, side) for batch in self._batches for side in range(2)])
        embedding.weight = tables[1] = original
        return runs

    def _solve_block(self, runs: Lockstep, number: int, block: nn.Module) -> None:
        with self._model.loaded(self._model.weights_in(block)):
            runs.resume([None] * len(runs.calls))
            self._solve_until(runs, block)
        self._last_inputs = None
        self._is_stateless &= all(call.keywords["is_stateless"] for call in runs.calls)
        if number >= self._resumed_blocks:
            self._save(number + 1, [call.keywords["output"] for call in runs.calls])
        runs.resume([None] * len(runs.calls))

    def _solve_until(self, runs: Lockstep, stop: nn.Module | None) -> None:
        while (module := runs.module) is not stop:
            if isinstance(module, SeparateExperts):
                runs.resume(self._through_experts(runs, module))
            elif module is not None and module in self._layers:
                runs.resume(self._through_layer(runs, module))
            else:
                raise CheckpointError(
                    f"{self._model.checkpoint.location}: does not run its blocks once each and in "
                    "order, as calibration needs; use --method search"
                )

    def _through_layer(self, runs: Lockstep, module: nn.Module) -> Iterator[Tensor]:
        """Solve the layer, and give its output for each pass."""
        inputs, bias = self._inputs_at(runs, module), getattr(module, "bias", None)
        outputs = [module(batch) for batch in inputs.original]
        narrows = outputs[0].shape[-1] < inputs.original[0].shape[-1] and bias is None
        rounding = self._last_rounding
        weight = self._quantized_weight(module, inputs, outputs if narrows else None)
        self._last_inputs, self._last_rounding = inputs, rounding  # Other experts may have run meanwhile.
        weight = weight.to(self._model.device.dtype)
        for batch in inputs.quantized:
            yield outputs.pop(0)
            yield nn.functional.linear(batch, weight, bias)

    def _through_experts(self, runs: Lockstep, experts: SeparateExperts) -> Iterator[Tensor]:
        """Solve each expert on the tokens that the quantized model routes to it, and give all outputs."""
        inputs = [routing(*call.arguments, **call.keywords) for call in runs.calls]
        (original_hidden, *original_routes), (hidden, choices, weights) = (
            [torch.cat(parts) for parts in zip(*side, strict=True)] for side in (inputs[::2], inputs[1::2])
        )
        output = torch.zeros_like(hidden)

        def through_expert(expert: nn.Module, tokens: Tensor, ranks: Tensor) -> None:
            passes = [partial(expert, one[tokens]) for one in (original_hidden, hidden)]
            with closing(Lockstep(passes)) as pair:
                self._solve_until(pair, None)
                _, quantized = pair.calls
                output.index_add_(0, tokens, (quantized * weights[tokens, ranks, None]).to(output.dtype))

        jobs = [partial(through_expert, *route) for route in experts.routes(choices)]
        size = stack_size(experts[0], max((len(job.args[1]) for job in jobs), default=0), hidden.device)
        for first in range(0, len(jobs), size):
            self._solve.side_by_side(jobs[first : first + size])
        sizes, original = (
            [len(batch) for batch, *_ in inputs[::2]],
            experts(original_hidden, *original_routes),
        )
        for both in zip(original.split(sizes), output.split(sizes), strict=True):
            yield from both

    def _inputs_at(self, runs: Lockstep, module: nn.Module) -> LayerInputs:
        """Gather the layer's inputs. q, k and v share theirs, and so one Hessian, unless each has weights."""
        batches, name = [call.arguments[0] for call in runs.calls], self._layers[module].name
        original, quantized = batches[::2], batches[1::2]
        rounding, last = self._task.roundings.get(name), self._last_inputs
        is_shared = last and last.original[0] is original[0] and rounding == self._last_rounding
        if self._importance or not last or not is_shared:
            self._last_rounding = rounding
            if rounding:  # The layer is solved for, and run on, what a runtime would hand it.
                quantized = [rounding(batch) for batch in quantized]
            weights, tokens = None, sum(batch[..., 0].numel() for batch in quantized)
            # Only where a layer sees each token once are the tokens' positions known.
            if module not in self._model.expert_layers and tokens == len(self._by_position):
                own = self._importance(name) if self._importance else None
                weights = self._by_position if own is None else self._by_position * own
            self._last_inputs = last = LayerInputs(original, quantized, name, weights)
        return last

    def _quantized_weight(
        self, module: nn.Module, inputs: LayerInputs, outputs: list[Tensor] | None
    ) -> Tensor:
        """Solve the layer unless that is done, and give its dequantized weight as [outputs, inputs]."""
        task, source, place = self._task, self._layers[module], self._model.device.place
        is_transposed = not isinstance(module, nn.Linear)
        if module in self._solved:
            grid, levels = task.solution(source)
        else:
            weight = read_tensor(source).to(place, torch.float32)  # The module may hold it rounded to BF16.
            weight = weight.T if is_transposed else weight
            grid, levels = self._solve(layer_of(task, source.name, weight, inputs, outputs, is_transposed))
            task.cache.save_solution(source, grid.to_solution(levels))
            self._solved.add(module)
            self._done_bytes += source.size
            task.progress(SOLVE, self._done_bytes, self._total_bytes)
        return grid.dequantize(levels).T if is_transposed else grid.dequantize(levels)

    def _save(self, blocks: int, outputs: Sequence[Any]) -> None:
        """Keep what resuming needs. A block returns its hidden states, alone or first in a tuple."""
        length = 0 if isinstance(outputs[0], Tensor) else len(outputs[0])
        facts = {"blocks": blocks, "tuple length": length, "is stateless": self._is_stateless}
        state = {name: torch.tensor(value) for name, value in facts.items()}
        state["solved"] = torch.tensor([module in self._solved for module in self._layers], dtype=torch.bool)
        state |= {f"hidden {index}": one[0] if length else one for index, one in enumerate(outputs)}
        self._task.cache.save(_STATE, state)

    def _restore(self) -> dict[str, Tensor]:
        """Take up an interrupted run's state, and give it, if none of its solutions is lost."""
        if (state := self._task.cache.load(_STATE)) is None:
            return {}
        solved = {module for module, flag in zip(self._layers, state["solved"].tolist(), strict=True) if flag}
        if not all(self._task.cache.has_solution(self._layers[module]) for module in solved):
            return {}
        self._solved, self._done_bytes = solved, sum(self._layers[module].size for module in solved)
        self._resumed_blocks, self._is_stateless = int(state["blocks"]), bool(state["is stateless"])
        return state


def solution_bytes(weights: Encoded) -> int:
    return sum(stored_size(weight.shape, encoding) + FILE_BYTES for weight, encoding in weights)


def pipeline_bytes(model: LazyModel, tokens: int, weights: Encoded) -> int:
    """The disk for the samples, the solutions, and both models' activations, which lie twice while saved."""
    streams = max(getattr(model.config, name, None) or 1 for name in _STREAM_COUNTS)
    activations = 2 * tokens * streams * int(model.config.hidden_size) * model.device.dtype.itemsize
    return tokens * torch.int64.itemsize + solution_bytes(weights) + 2 * (activations + FILE_BYTES)


def _enter_block(block: nn.Module, *arguments: Any, **keywords: Any) -> Any:
    """A block's `forward` that pauses before it, where it may be given the output instead, and after it."""
    if (saved := pause(block)) is not None:
        return saved
    output = type(block).forward(block, *arguments, **keywords)
    returns_more = not isinstance(output, Tensor) and any(one is not None for one in output[1:])
    is_stateless = not returns_more and _holds_no_state((*arguments, *keywords.values()))
    pause(block, output=output, is_stateless=is_stateless)
    return output


def _holds_no_state(argument: object) -> bool:
    """A block could leave something for later ones in any other object, as shared keys and values are."""
    if isinstance(argument, tuple):
        return all(map(_holds_no_state, argument))
    return argument is None or isinstance(argument, Tensor | int | float | str)


def _saved_output(state: Mapping[str, Tensor], index: int, place: torch.device) -> Any:
    """What the last finished block gave one pass. It stands in for the output of every finished block."""
    hidden, length = state[f"hidden {index}"].to(place, copy=True), int(state["tuple length"])
    return (hidden, *[None] * (length - 1)) if length else hidden
